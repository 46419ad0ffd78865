//go:build !cgo

#include "textflag.h"

// func cloneAndRunAddress() uintptr
TEXT ·cloneAndRunAddress(SB), NOSPLIT, $0-8
	MOVQ	$·cloneAndRun(SB), AX
	MOVQ	AX, ret+0(FP)
	RET
