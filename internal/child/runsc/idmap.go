package runsc

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/runscmsg"
)

// A runsc that is not uid 0 runs these two to map the ids of its children. The real ones
// are setuid, and would consult /etc/subuid; the kernel lets these map only our own ids.
const (
	uidMapper = "newuidmap"
	gidMapper = "newgidmap"
)

func init() {
	var err error
	switch path.Base(os.Args[0]) {
	case uidMapper:
		err = writeIDMap("uid_map", os.Args[1:])
	case gidMapper:
		err = writeIDMap("gid_map", os.Args[1:])
	case runscmsg.SentryName:
		err = startKernel(os.Args)
	default:
		return
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[0], err)
		os.Exit(1)
	}
	os.Exit(0)
}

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
