// This program prints GOMAXPROCS, and the CPU quota in the file that the Go runtime keeps open to
// follow it. GOMAXPROCS alone would prove nothing on two processors, since it never falls below two.
package main

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
)

func main() {
	descriptors, _ := filepath.Glob("/proc/self/fd/*")
	for _, fd := range descriptors {
		target, _ := os.Readlink(fd)
		if name := filepath.Base(target); name == "cpu.max" || name == "cpu.cfs_quota_us" {
			text, _ := os.ReadFile(fd)
			fmt.Println("Go:", runtime.GOMAXPROCS(0), "processors, quota", strings.Fields(string(text))[0])
		}
	}
}
