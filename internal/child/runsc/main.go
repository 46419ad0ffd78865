// Package runsc is the launcher of gVisor's runsc: it writes the OCI bundle for a root that
// init has built, and becomes runsc. It runs as a command of that init, with the workload's
// ids on the host, and has capabilities only in a user namespace that maps no others.
package runsc

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

// container is runsc's name for every sandbox, since each has a state directory of its own.
const container = "cordon"

func init() {
	var err error
	switch path.Base(os.Args[0]) {
	case runscmsg.Role:
		err = launch()
	case uidMapper:
		err = writeIDMap("uid_map", os.Args[1:])
	case gidMapper:
		err = writeIDMap("gid_map", os.Args[1:])
	default:
		return
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[0], err)
		os.Exit(1)
	}
	os.Exit(0)
}

// launch returns only if it fails. It runs on the main thread, which alone enters the new root.
func launch() error {
	var request runscmsg.Request
	if err := json.NewDecoder(io.NewSectionReader(os.Stdout, 0, math.MaxInt64)).Decode(&request); err != nil {
		return fmt.Errorf("read the request: %w", err)
	}
	if err := unix.Dup3(unix.Stderr, unix.Stdout, 0); err != nil {
		return os.NewSyscallError("dup3", err)
	}
	global, options := flags(&request), request.Options
	if request.Verb == runscmsg.Run || request.Verb == runscmsg.Restore {
		if err := enterOwnRoot(&request); err != nil {
			return err
		}
		if err := writeBundle(&request); err != nil {
			return fmt.Errorf("write the bundle: %w", err)
		}
		options = append(options, "detach", "bundle="+runscmsg.StateDir)
	}
	argv := slices.Concat([]string{"runsc"}, dashed(global), []string{request.Verb}, dashed(options), []string{container})
	return os.NewSyscallError("execve "+runscmsg.Runsc, unix.Exec(runscmsg.Runsc, argv, []string{"PATH=" + mapperDir}))
}

func flags(request *runscmsg.Request) []string {
	all := []string{
		"root=" + runscmsg.StateDir, "platform=systrap", "network=sandbox",
		// The sandbox's cgroups are the supervisor's, and the host's settings the operator's.
		"ignore-cgroups", "host-settings=ignore",
		// Writes go to the root that init built, so that disks, snapshots and change sets have them.
		"overlay2=none",
		// By default sandboxes share one, which is of no use where each has a state directory of its own.
		"gofer-network-namespace=new",
	}
	if slices.ContainsFunc(request.Root.Mounts, isSocket) {
		all = append(all, "host-uds=open")
	}
	if isRoot(&request.Root) {
		// A container engine needs raw sockets. Their packets meet the firewall like any other.
		all = append(all, "allow-suid", "net-raw", "allow-packet-socket-write")
	}
	return all
}

// isSocket reports whether a mount is of one of the host's sockets.
func isSocket(m rootplan.Mount) bool {
	info, err := os.Lstat(m.Target)
	return m.Kind == rootplan.Grant && err == nil && info.Mode()&os.ModeSocket != 0
}

func dashed(options []string) (args []string) {
	for _, option := range options {
		args = append(args, "--"+option)
	}
	return args
}

// A runsc that is not uid 0 runs these two to map the ids of its children. The real ones
// are setuid, and would consult /etc/subuid; the kernel lets these map only our own ids.
const (
	uidMapper = "newuidmap"
	gidMapper = "newgidmap"
)

// writeIDMap takes a pid, and then three numbers for each line of the map.
func writeIDMap(file string, args []string) error {
	if len(args)%3 != 1 {
		return errors.New("want a pid and triples of numbers")
	}
	var text strings.Builder
	for line := range slices.Chunk(args[1:], 3) {
		fmt.Fprintln(&text, strings.Join(line, " "))
	}
	return os.WriteFile(path.Join("/proc", args[0], file), []byte(text.String()), 0)
}
