// Package docker starts an image's own dockerd in a gVisor sandbox, with what that needs there: cgroups,
// address translation, a name server for containers, and the sandbox's certificate authority.
// It is one of the workload's commands, and has no right that they lack.
package docker

import (
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

const (
	dataDir = "/var/lib/docker"
	// wrapperDir comes first in dockerd's PATH, and has this program under the name runc.
	wrapperDir = rootplan.RunDir + "/docker"
)

func init() {
	var err error
	switch path.Base(os.Args[0]) {
	case path.Base(runscmsg.Dockerd):
		err = runDaemon(os.Args[1:])
	case "runc":
		err = runRunc(os.Args[1:])
	default:
		return
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.Exited() {
		os.Exit(exit.ExitCode())
	} else if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", path.Base(os.Args[0]), err)
		os.Exit(1)
	}
	os.Exit(0)
}

// runDaemon returns when dockerd has ended.
func runDaemon(args []string) error {
	if os.Geteuid() != 0 {
		return errors.New("it must run as root: launch the sandbox with --image and --root")
	}
	if _, err := exec.LookPath("dockerd"); err != nil {
		return errors.New("the image has no dockerd; install Docker in it first")
	}
	address, err := linkAddress()
	if err != nil {
		return err
	}
	if err := relayDNS(); err != nil {
		return fmt.Errorf("serve names to containers (is dockerd running already?): %w", err)
	}
	if err := errors.Join(mountCgroups(), mountData(), translateAddresses(address), installWrapper()); err != nil {
		return err
	}
	// gVisor's netfilter lacks most of what dockerd would ask of it. Published ports go through its proxy instead.
	own := []string{"--iptables=false", "--ip6tables=false", "--dns=" + containersResolver}
	dockerd := exec.Command("dockerd", slices.Concat(own, args)...) //nolint:noctx,gosec // It is the workload's own.
	dockerd.Env = append(os.Environ(), "PATH="+wrapperDir+":"+os.Getenv("PATH"))
	dockerd.Stdout, dockerd.Stderr = os.Stdout, os.Stderr
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, unix.SIGTERM, unix.SIGINT, unix.SIGHUP)
	// In a group of its own, it gets each signal once. It gives up an orderly end at the fourth.
	dockerd.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	if err := dockerd.Start(); err != nil {
		return err
	}
	go func() {
		for s := range signals {
			_ = dockerd.Process.Signal(s) // It may have ended.
		}
	}()
	return dockerd.Wait()
}

// linkAddress returns the sandbox's IPv4 address, the only source that its firewall has a route back to.
func linkAddress() (net.IP, error) {
	link, err := net.InterfaceByName("eth0")
	if err != nil {
		return nil, err
	}
	addresses, err := link.Addrs()
	for _, address := range addresses {
		if subnet, ok := address.(*net.IPNet); ok && subnet.IP.To4() != nil {
			return subnet.IP, nil
		}
	}
	return nil, errors.Join(errors.New("eth0 has no IPv4 address"), err)
}

// mountOnce mounts a filesystem on dir unless something is mounted there, and reports whether it has.
func mountOnce(kind, dir, options string) (bool, error) {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return false, err
	}
	if there, err := mountinfo.GetMounts(mountinfo.SingleEntryFilter(dir)); err != nil || len(there) > 0 {
		return false, err
	}
	if err := unix.Mount(kind, dir, kind, 0, options); err != nil {
		return false, fmt.Errorf("mount %s: %w", dir, err)
	}
	return true, nil
}

// mountCgroups leaves pids out. gVisor charges a process to its own group alone, so one in a container's would escape the sandbox's limit.
func mountCgroups() error {
	_, err := mountOnce("tmpfs", rootplan.CgroupDir, "mode=755")
	for _, controller := range []string{"cpu", "cpuacct", "cpuset", "devices", "memory"} {
		if err == nil {
			_, err = mountOnce("cgroup", path.Join(rootplan.CgroupDir, controller), controller)
		}
	}
	return err
}

// mountData gives dockerd a tmpfs, since the sandbox's root is an overlay, in which another cannot mark a deletion.
func mountData() error {
	if kept, _ := os.ReadDir(dataDir); len(kept) > 0 {
		return nil
	}
	mounted, err := mountOnce("tmpfs", dataDir, "mode=710")
	if mounted {
		fmt.Fprintf(os.Stderr, "%s is in memory, and is not on the sandbox's disk; to keep images, mount a volume there\n", dataDir)
	}
	return err
}

// translateAddresses makes the containers' packets leave as the sandbox's own.
func translateAddresses(address net.IP) error {
	if err := os.WriteFile("/proc/sys/net/ipv4/ip_forward", []byte("1"), 0); err != nil {
		return err
	}
	iptables, err := exec.LookPath("iptables-legacy")
	if err != nil {
		return errors.New("the image has no iptables-legacy, which gives containers their network; install iptables")
	}
	rules := [][]string{{"-F", "POSTROUTING"}}
	for _, protocol := range []string{"tcp", "udp"} {
		rules = append(rules, []string{"-A", "POSTROUTING", "-o", "eth0", "-p", protocol, "-j", "SNAT", "--to-source", address.String()})
	}
	for _, rule := range rules {
		if out, err := exec.Command(iptables, append([]string{"-t", "nat"}, rule...)...).CombinedOutput(); err != nil { //nolint:noctx,gosec // It is the workload's own.
			return fmt.Errorf("iptables %v: %v: %s", rule, err.Error(), out)
		}
	}
	// dockerd runs iptables by that name for each container's own name server, whatever its flags say.
	return link(iptables, "iptables")
}

func installWrapper() error { return link(runscmsg.Dockerd, "runc") }

// link puts a program in wrapperDir.
func link(program, name string) error {
	if err := errors.Join(os.MkdirAll(wrapperDir, 0o755), os.RemoveAll(path.Join(wrapperDir, name))); err != nil {
		return err
	}
	return os.Symlink(program, path.Join(wrapperDir, name))
}
