/* The thread that measures reactors and queues, and asks for the moves that balance.h chooses. */
#pragma once

/* With one reactor there is no such thread. */
int vhost_balancer_start(void);
void vhost_balancer_stop(void);
