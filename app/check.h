/* --check: finds what would end a start, as far as that shows without opening any storage. */
#pragma once

/* After control_start(). It writes, locks and listens on nothing. */
int server_check(int (*add_flags)(void));
