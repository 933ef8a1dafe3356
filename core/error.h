/* For a program that works for other users. */
#pragma once

/* From now on, "Permission denied" in a failure says who was denied. Call it before any thread. */
void core_error_name_server_user(void);
