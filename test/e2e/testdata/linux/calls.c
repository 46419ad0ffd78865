/* Makes calls that an unprivileged process on the host may make, or is refused
 * for another reason, and prints each one's error number, or 0. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/keyctl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static void show(const char *name, long result) { printf("%s %d\n", name, result < 0 ? errno : 0); }

int main(void) {
	int file = open("plain", O_CREAT | O_WRONLY, 0644);
	show("chmod", fchmod(file, 0755));
	show("setuid-bit", fchmod(file, 04755));
	show("setgid-file", open("setgid", O_CREAT | O_WRONLY, 02755));
	show("keyctl", syscall(SYS_keyctl, KEYCTL_GET_KEYRING_ID, KEY_SPEC_THREAD_KEYRING, 1));
	/* The kernel would say ENOTTY, EFAULT or EINVAL to these four. */
	show("tiocsti", ioctl(file, TIOCSTI, "x"));
	show("io_uring", syscall(SYS_io_uring_setup, 1, NULL));
	show("bpf", syscall(SYS_bpf, -1, NULL, 0));
	show("mount", syscall(SYS_mount, NULL, NULL, NULL, 0, NULL));
	show("user-namespace", unshare(CLONE_NEWUSER));
	return 0;
}
