/* glibc starts both threads and processes with clone3, and must fall back. */
#include <pthread.h>
#include <stdlib.h>

static void *run(void *command) { return system(command) ? command : NULL; }

int main(void) {
	pthread_t thread;
	void *failed;
	return pthread_create(&thread, NULL, run, "echo ok") || pthread_join(thread, &failed) || failed;
}
