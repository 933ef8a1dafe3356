/*
 * An orderly stop waits for every request, and no other server can start meanwhile. So one that a
 * file or Ceph holds up for 0.5 s ends as a kill would, provided that no guest loses a request by
 * it.
 */
#pragma once

/* `status` is what the process then exits with. */
void stop_watch_start(int status);
void stop_watch_stop(void);
