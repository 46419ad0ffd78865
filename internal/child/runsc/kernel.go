package runsc

import (
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/runscmsg"
)

// syncFlag names the descriptor that ends once runsc has mapped the ids of the kernel's user namespace.
const syncFlag = "--sync-userns-fd="

// startKernel waits for the ids, and then becomes gVisor's kernel, which it spares that wait.
//
// A kernel that has waited executes itself again, and unless it is uid 0 that loses the few capabilities that it means
// to keep. It then cannot open, and so cannot chmod, a file that the workload has closed to itself. That exec may also
// come from a second thread, and runsc fails if it looks at the kernel's namespaces in that moment.
func startKernel(argv []string) error {
	if n := slices.IndexFunc(argv, func(arg string) bool { return strings.HasPrefix(arg, syncFlag) }); n >= 0 {
		fd, err := strconv.ParseUint(argv[n][len(syncFlag):], 10, 31)
		if err == nil {
			unix.CloseOnExec(int(fd))
			_, err = io.Copy(io.Discard, os.NewFile(uintptr(fd), "sync"))
		}
		if err != nil {
			return fmt.Errorf("wait for the id maps: %w", err)
		}
		argv = slices.Delete(argv, n, n+1)
	}
	return os.NewSyscallError("execve", unix.Exec(runscmsg.Prewarmer, argv, os.Environ()))
}
