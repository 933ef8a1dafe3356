/* --detach: the server goes on in the background, and the command ends once that is ready. */
#pragma once

/* Runs the program again. Unless it fails, it returns only there. */
int detach_start(char **argv);
/* Ends the command with this status. It does nothing the second time, or if there is none. */
void detach_end(int status);
