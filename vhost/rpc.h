/* What the vhost methods share, and what the server's flags need of them. */
#pragma once

#include "bdev/rpc.h"
#include "vhost/vhost.h"

#define VHOST_NOUN "controller"

extern const struct control_takeover vhost_takeover;
extern const struct control_module vhost_control_module;
extern const struct control_method vhost_disk_methods[];
extern const struct control_method vhost_poll_methods[];
extern const struct control_method vhost_queue_methods[];

/* Appends the controller's running queues to an array. */
void vhost_queues_describe(json_object *queues, const char *name);

/* Sets the directory of vhost sockets (NULL: the working directory). The string is kept. */
int vhost_socket_dir_set(const char *directory);
/* Returns the path of the socket with this name and suffix, to free(), or NULL. */
char *vhost_socket_path(const char *name, const char *suffix);

/* Who may connect to the sockets that do not say. Each text may be NULL. */
int vhost_access_set_default(const char *owner, const char *group, const char *mode);

/* In a plan: finds the controller that the call's "ctrlr" names. */
int vhost_rpc_find_controller(struct control_call *call, struct control_object **controller);

/* Sets the server's mode by its name, for as long as no call has set another. */
int vhost_poll_mode_set_default(const char *name);
/* The mode that a checked parameter names; CORE_POLL_DEFAULT if it is absent. */
enum core_poll_mode vhost_poll_mode_read(json_object *params, const char *key);

/* Splits NAME=SOURCE. `name` is to be freed, and `source` points into the text. */
int vhost_disk_parse(const char *text, char **name, const char **source);
