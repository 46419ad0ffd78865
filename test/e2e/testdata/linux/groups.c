/* Calls setgroups while a second thread writes over the stack beneath the call,
 * where the sandbox puts the list that the kernel reads. Says so if group 0 goes. */
#include <pthread.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static gid_t other = 101;

static void *scribble(void *frame) {
	for (;;)
		for (int i = 34; i < 80; i++)
			((volatile gid_t *)frame)[-i] = other;
}

int main(void) {
	gid_t first[64];
	pthread_t thread;
	pthread_create(&thread, NULL, scribble, first);
	for (int i = 0; i < 2000; i++)
		if (syscall(SYS_setgroups, 1, &other) == 0 && getgroups(64, first) > 0) {
			int found = 0;
			for (int n = getgroups(64, first); n-- > 0;)
				found |= first[n] == 0;
			if (!found)
				return write(1, "dropped\n", 8) < 0;
		}
	return 0;
}
