package seccomp

import "golang.org/x/sys/unix"

const nativeArch = unix.AUDIT_ARCH_AARCH64

// Every call of arm64 is also one of amd64's, so the common tables are complete.

func archWorkloadRules() []rule { return nil }

func archGatewayCalls() calls { return nil }

func archGuardRules() []rule { return nil }

func archModeCalls() calls { return nil }
