/* The server as a service of systemd's. Outside one, these do nothing. */
#pragma once

/* Takes up the descriptor store. Before any other descriptor is opened. */
void service_start(void);
/* Once every disk has been tried: says so, and ends the stored sessions that found none. */
void service_announce_ready(void);
