package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// probeVariable, which holds a probeJob as JSON, makes this program the client of
// the egress measurements. It stays running, so that its start is not timed.
const probeVariable = "CORDON_BENCH_PROBE"

// A probeJob is one round's requests, each on a new connection to port 80.
type probeJob struct {
	Host  string
	Count int
	// MiB is the size of each answer. With 0 it is one line.
	MiB int
	// LookUpOnce leaves the lookup out of the rounds.
	LookUpOnce bool
	// NewNames sends each request to another subdomain of Host.
	NewNames bool
	// Stream replaces all of the above.
	Stream *streamJob
}

func (job probeJob) onHost(t testing.TB, name string, s *harness.Supervisor) contender {
	return probeContender(t, name, s, s.Env(job.variable(t)).Command(installProbe(t)))
}

func (job probeJob) inSandbox(t testing.TB, name string, s *harness.Supervisor, flags ...string) contender {
	probe := installProbe(t)
	box := s.Launch(append(flags, "--workspace", filepath.Dir(probe))...)
	return probeContender(t, name, s, s.Command(harness.Binary(t, "supctl"), "exec", box.ID, "--env", job.variable(t), "--", "./"+filepath.Base(probe)))
}

func (job probeJob) throughSlirp(t testing.TB, s *harness.Supervisor) contender {
	peer := peersOf(t, s).slirped(installProbe(t))
	peer.cmd.Args = slices.Insert(peer.cmd.Args, 1, "--die-with-parent")
	peer.cmd.Env = append(peer.cmd.Env, job.variable(t))
	c := probeContender(t, "through slirp4netns", s, peer.cmd)
	harness.Check(t, peer.connect())
	t.Cleanup(func() { harness.Check(t, peer.disconnect()) })
	return c
}

func (job probeJob) variable(t testing.TB) string {
	text, err := json.Marshal(job)
	harness.Check(t, err)
	return probeVariable + "=" + string(text)
}

// installProbe copies this program to where the caller can run it.
func installProbe(t testing.TB) string {
	probe := filepath.Join(harness.TempDir(t, harness.Alice, harness.File{Name: "probe", Content: harness.ReadFile(t, "/proc/self/exe")}), "probe")
	harness.Check(t, os.Chmod(probe, 0o755))
	return probe
}

// probeContender asks for a round with a line, and gets back an empty one or an error.
func probeContender(t testing.TB, name string, s *harness.Supervisor, cmd *exec.Cmd) contender {
	requests, err := cmd.StdinPipe()
	harness.Check(t, err)
	out, err := cmd.StdoutPipe()
	harness.Check(t, err)
	probe, replies := s.Spawn(cmd), bufio.NewReader(out)
	return contender{name: name, run: func() error {
		_, _ = io.WriteString(requests, "\n") // a failure shows in the read
		reply, err := replies.ReadString('\n')
		if err != nil {
			return fmt.Errorf("the probe ended: %w\n%s", err, probe.Stderr())
		}
		if reply != "\n" {
			return errors.New(reply)
		}
		return nil
	}}
}

// serveAsProbe does not return if this process is a probe.
func serveAsProbe() {
	text, isProbe := os.LookupEnv(probeVariable)
	if !isProbe {
		return
	}
	var job probeJob
	err := json.Unmarshal([]byte(text), &job)
	if err == nil {
		err = job.serve(os.Stdin, os.Stdout)
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
	os.Exit(0)
}

func (job probeJob) serve(requests io.Reader, replies io.Writer) error {
	if job.Stream != nil {
		return job.Stream.serve(requests, replies)
	}
	host, address := job.Host, job.Host
	if job.LookUpOnce {
		addresses, err := net.LookupHost(host)
		if err != nil {
			return err
		}
		address = addresses[0]
	}
	buf, lines := make([]byte, 1<<20), bufio.NewScanner(requests)
	for round := 0; lines.Scan(); round++ {
		for i := range job.Count {
			if job.NewNames {
				host = fmt.Sprintf("n%d-%d.%s", round, i, job.Host)
				address = host
			}
			if err := job.get(address, host, buf); err != nil {
				return err
			}
		}
		if _, err := io.WriteString(replies, "\n"); err != nil {
			return err
		}
	}
	return lines.Err()
}

func (job probeJob) get(address, host string, buf []byte) error {
	conn, err := net.Dial("tcp4", address+":80")
	if err != nil {
		return err
	}
	defer conn.Close()
	path := "/"
	if job.MiB > 0 {
		path = fmt.Sprint("/mb/", job.MiB)
	}
	_, err = fmt.Fprintf(conn, "GET %s HTTP/1.1\r\nHost: %s\r\nConnection: close\r\n\r\n", path, host)
	if err := errors.Join(err, conn.SetDeadline(time.Now().Add(testenv.Patience))); err != nil {
		return err
	}
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	// The wrapper hides Discard's ReadFrom, whose small buffer would be what is measured.
	size, err := io.CopyBuffer(struct{ io.Writer }{io.Discard}, response.Body, buf)
	if err == nil && (response.StatusCode != http.StatusOK || size < max(1, int64(job.MiB)<<20)) {
		err = fmt.Errorf("%s%s answered %s with %d bytes", host, path, response.Status, size)
	}
	return err
}
