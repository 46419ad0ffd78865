/* Calls getpid in the i386 convention. Its number, 20, is that of writev on
 * amd64, so a filter that ignored the architecture would allow it. */
#include <unistd.h>

int main(void) {
	long result = 20;
	__asm__ volatile("int $0x80" : "+a"(result) : : "r8", "r9", "r10", "r11", "memory");
	return result != getpid();
}
