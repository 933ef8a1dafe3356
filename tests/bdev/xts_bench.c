/*
 * bench-xts encrypt|decrypt SECTOR_SIZE SECONDS prints the cipher's own rate, in pieces of 4 KiB a
 * second: AES-256-XTS from one buffer to another, both of which stay in the CPU's cache.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/modules/crypt/xts.h"

#define PIECE 4096
#define PIECES_A_LOOK 256 /* at the clock */

int main(int argc, char **argv)
{
	static _Alignas(PIECE) char from[PIECE], to[PIECE];
	const struct xts_key key = { .bytes = { 1 }, .size = XTS_KEY_MAX };
	struct xts xts;

	if (argc != 4 || xts_open(&xts, &key, strtoul(argv[2], NULL, 0)) < 0) {
		fprintf(stderr, "bench-xts encrypt|decrypt SECTOR_SIZE SECONDS\n%s\n",
			core_error());
		return 1;
	}

	bool encrypt = strcmp(argv[1], "encrypt") == 0;
	uint64_t start_ns = core_clock(), count = 0;
	uint64_t end_ns = start_ns + (uint64_t)(strtod(argv[3], NULL) * CORE_SEC);

	while (++count % PIECES_A_LOOK || core_clock() < end_ns)
		if (xts_run(&xts, encrypt, count * PIECE, to, from, PIECE) < 0)
			return 1;
	printf("%.0f\n", (double)(count - 1) * CORE_SEC / (double)(core_clock() - start_ns));
	xts_close(&xts);
	return 0;
}
