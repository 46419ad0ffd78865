#include "go_asm.h"
#include "textflag.h"

#define SYS_write	1
#define SYS_exit_group	231
#define SYS_clone3	435

// func cloneAndRun(args *cloneArgs, calls *call, count, failures int, report *failure) int
TEXT ·cloneAndRun(SB), NOSPLIT|NOFRAME, $0-48
	// A system call leaves these registers alone.
	MOVQ	calls+8(FP), BX
	MOVQ	count+16(FP), R12
	MOVQ	failures+24(FP), R13
	MOVQ	report+32(FP), R15

	MOVQ	args+0(FP), DI
	MOVQ	$cloneArgs__size, SI
	MOVQ	$SYS_clone3, AX
	SYSCALL
	TESTQ	AX, AX
	JEQ	child
	MOVQ	AX, ret+40(FP)
	RET

child:
	XORL	R8, R8
	XORL	R9, R9

next:
	CMPQ	failure_call(R15), R12
	JGE	exit
	MOVQ	call_number(BX), AX
	MOVQ	(call_args+0)(BX), DI
	MOVQ	(call_args+8)(BX), SI
	MOVQ	(call_args+16)(BX), DX
	MOVQ	(call_args+24)(BX), R10
	SYSCALL
	CMPQ	AX, $-4095
	JCC	failed
	INCQ	failure_call(R15)
	ADDQ	$call__size, BX
	JMP	next

failed:
	NEGQ	AX
	MOVQ	AX, failure_errno(R15)
	MOVQ	R13, DI
	MOVQ	R15, SI
	MOVQ	$failure__size, DX
	MOVQ	$SYS_write, AX
	SYSCALL

exit:
	MOVQ	$const_codeFailed, DI
	MOVQ	$SYS_exit_group, AX
	SYSCALL
	JMP	exit
