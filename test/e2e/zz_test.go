package e2e

import (
	"fmt"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"os"
	"slices"
	"testing"
	"time"
)

func TestZZ(t *testing.T) {
	vs, _ := os.ReadDir("/tmp/zv")
	for _, v := range vs {
		s := harness.Start(t, harness.Release("/tmp/zv/"+v.Name()), harness.Config("gvisor: {runsc: "+harness.Runsc(t)+"}"))
		api := s.As(harness.Root).Client()
		m := map[string][]time.Duration{}
		tm := func(k string, f func()) { t0 := time.Now(); f(); m[k] = append(m[k], time.Since(t0)) }
		for n := range 6 {
			time.Sleep(250 * time.Millisecond)
			t0 := time.Now()
			box, err := api.Launch(t.Context(), &cordonv1.Spec{Isolation: cordonv1.IsolationMode_ISOLATION_MODE_GVISOR})
			harness.Check(t, err)
			k := "launch"
			if n == 0 {
				k = "cold"
			}
			m[k] = append(m[k], time.Since(t0))
			tm("first", func() { harness.Check(t, box.Command(t.Context(), "true").Run()) })
			if n == 5 {
				time.Sleep(1200 * time.Millisecond)
				for range 20 {
					tm("exec", func() { harness.Check(t, box.Command(t.Context(), "true").Run()) })
					time.Sleep(30 * time.Millisecond)
				}
				for range 2 {
					tm("procs", func() {
						harness.Check(t, box.Command(t.Context(), "sh", "-c", "for n in $(seq 50); do /bin/true; done").Run())
					})
					tm("files", func() {
						harness.Check(t, box.Command(t.Context(), "sh", "-c", `mkdir out; cd out; python3 -c 'for n in range(1000): open(f"f{n}", "wb").write(bytes(15000))'; ls -l >/dev/null; cat * >/dev/null; cd ..; rm -r out`).Run())
					})
				}
			}
			box.Teardown(t.Context())
		}
		fmt.Printf("%-10s", v.Name())
		for _, k := range []string{"cold", "launch", "first", "exec", "procs", "files"} {
			slices.Sort(m[k])
			fmt.Printf(" %s %6.1f", k, m[k][(len(m[k])-1)/2].Seconds()*1000)
		}
		fmt.Println()
		s.Stop()
	}
}
func TestZF(t *testing.T) {
	s := harness.Start(t, harness.Flags("--log-level=debug"), harness.Config("gvisor: {runsc: "+harness.Runsc(t)+"}"))
	api := s.As(harness.Root).Client()
	for range 3 {
		time.Sleep(300 * time.Millisecond)
		fmt.Println(time.Now().Format("05.000"), "launch")
		b, _ := api.Launch(t.Context(), &cordonv1.Spec{Isolation: cordonv1.IsolationMode_ISOLATION_MODE_GVISOR})
		b.Teardown(t.Context())
	}
	box, err := api.Launch(t.Context(), &cordonv1.Spec{Isolation: cordonv1.IsolationMode_ISOLATION_MODE_GVISOR, DiskBytes: 64 << 20})
	harness.Check(t, err)
	box.Command(t.Context(), "python3", "-c", "import time; numbers = list(range(100000)); time.sleep(3600)").StartDetached()
	for range 3 {
		time.Sleep(500 * time.Millisecond)
		t0 := time.Now()
		f, err := box.Fork(t.Context(), nil)
		harness.Check(t, err)
		fmt.Println(t0.Format("05.000"), "fork", time.Since(t0))
		api.Sandbox(f[0].GetId()).Teardown(t.Context())
	}
	fmt.Println(s.Log())
}
func TestZB(t *testing.T) {
	s := harness.Start(t)
	api := s.As(harness.Root).Client()
	for range 3 {
		time.Sleep(300 * time.Millisecond)
		t0 := time.Now()
		b, _ := api.Launch(t.Context(), &cordonv1.Spec{Isolation: cordonv1.IsolationMode_ISOLATION_MODE_GVISOR})
		fmt.Println(t0.Format("05.000"), time.Since(t0))
		os.RemoveAll("/tmp/zz")
		os.Mkdir("/tmp/zz", 0o755)
		d := fmt.Sprintf("/proc/%d/root/run/cordon/runsc/", s.Helper(s.Sandbox(b.ID()), "init"))
		es, _ := os.ReadDir(d)
		for _, e := range es {
			x, _ := os.ReadFile(d + e.Name())
			os.WriteFile("/tmp/zz/"+e.Name(), x, 0o644)
		}
		b.Teardown(t.Context())
	}
}
func TestZE(t *testing.T) {
	s := harness.Start(t)
	api := s.As(harness.Root).Client()
	box, err := api.Launch(t.Context(), &cordonv1.Spec{Isolation: cordonv1.IsolationMode_ISOLATION_MODE_GVISOR})
	harness.Check(t, err)
	c := box.Command(t.Context(), "sh")
	ir, iw, _ := os.Pipe()
	or, ow, _ := os.Pipe()
	c.Stdin, c.Stdout = ir, ow
	harness.Check(t, c.Start())
	b2, _ := api.Launch(t.Context(), &cordonv1.Spec{Isolation: cordonv1.IsolationMode_ISOLATION_MODE_GVISOR})
	time.Sleep(1200 * time.Millisecond)
	m := map[string][]time.Duration{}
	tm := func(k string, f func()) {
		time.Sleep(60 * time.Millisecond)
		t0 := time.Now()
		f()
		m[k] = append(m[k], time.Since(t0))
	}
	for range 40 {
		tm("echo", func() { iw.WriteString("echo\n"); or.Read(make([]byte, 1)) })
		tm("true;echo", func() { iw.WriteString("/bin/true;echo\n"); or.Read(make([]byte, 1)) })
		tm("exec", func() { b2.Command(t.Context(), "true").Run() })
	}
	for k, v := range m {
		slices.Sort(v)
		fmt.Println(k, v[len(v)/2])
	}
	iw.Close()
	c.Wait()
}
func TestZD(t *testing.T){
 vs,_:=os.ReadDir("/tmp/zv")
 for _,v:=range vs {
 s:=harness.Start(t, harness.Release("/tmp/zv/"+v.Name()))
 b:=s.Launch(gVisor,"--allow","a.test")
 fmt.Println(v.Name(), b.Sh(`for i in 1 2 3; do curl -s -o /dev/null -w '%{time_total} ' http://a.test/mb/64; done`).Stdout)
 if v.Name()=="base" { fmt.Println(b.Sh(`grep Tcp /proc/net/snmp; cat /proc/net/dev /proc/sys/net/ipv4/tcp_rmem; ip link`).Stdout); for _,m:=range s.Processes() { if len(m.Command)>13 && m.Command[:13]=="runsc-sandbox" { fmt.Println(s.As(harness.Root).Host("nsenter","-n","-t",fmt.Sprint(m.PID),"sh","-c","ss -0 -m -e; ip -s link").Stdout); break}} }
 s.Stop()
 }
}
