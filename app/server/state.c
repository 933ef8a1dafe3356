/* --state-file: the saved calls, kept on disk so that a restart serves the same disks. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "app/control/config.h"
#include "app/control/saved.h"
#include "app/server/server.h"
#include "bdev/bdev.h"

#define VERSION_KEY "ferrule_state"
#define VERSION 1

static struct {
	char *path; /* with links followed, which a rename would replace */
	char *new_path;
	int directory_fd;
	int lock_fd;

	pthread_mutex_t lock;
	bool writable; /* the file exists, or the start has ended and can create it */
	char *written;

	pthread_t thread;
	sem_t news;
	bool running;
	bool stopping;
} state = { .directory_fd = -1, .lock_fd = -1, .lock = PTHREAD_MUTEX_INITIALIZER };

static char *with_suffix(const char *suffix)
{
	char *path;

	return asprintf(&path, "%s%s", state.path, suffix) < 0 ? NULL : path;
}

static int write_all(int fd, const char *text)
{
	for (size_t left = strlen(text); left > 0;) {
		ssize_t written = write(fd, text, left);

		if (written < 0 && errno != EINTR)
			return -1;
		text += CORE_MAX(written, 0);
		left -= CORE_MAX(written, 0);
	}
	return 0;
}

/* A crash at any point leaves the old file or the new one, whole. */
static int replace_file(const char *text)
{
	if (strlen(text) >= CONTROL_CONFIG_MAX_MIB * CORE_MIB)
		return -EFBIG;
	unlink(state.new_path);

	CORE_AUTO_CLOSE int fd =
		open(state.new_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);

	if (fd >= 0 && write_all(fd, text) == 0 && write_all(fd, "\n") == 0 && fsync(fd) == 0 &&
	    rename(state.new_path, state.path) == 0 && fsync(state.directory_fd) == 0)
		return 0;

	int rc = -errno;

	unlink(state.new_path);
	return rc;
}

/* The snapshot is taken under the lock, so that a newer one is never overwritten by an older. */
static int save(void)
{
	CORE_LOCK_SCOPE(&state.lock);
	CONTROL_AUTO_PUT json_object *root = json_object_new_object();

	if (!state.writable)
		return 0;
	control_set_int(root, VERSION_KEY, VERSION);
	json_object_object_add(root, "subsystems",
			       control_saved_subsystems(CONTROL_SAVED_DONE | CONTROL_SAVED_OWED));
	json_object_object_add(root, "namespaces", server_identities_update());

	const char *text = json_object_to_json_string_ext(
		root,
		JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE);

	if (text && state.written && strcmp(text, state.written) == 0)
		return 0;

	int rc = text ? replace_file(text) : -ENOMEM;

	free(state.written);
	state.written = rc == 0 ? strdup(text) : NULL;
	return rc < 0 ? core_fail(rc, "state file %s: cannot write it: %s", state.path,
				  strerror(-rc))
		      : 0;
}

static int commit(void)
{
	int rc = save();

	if (rc < 0) {
		core_error_set("%s; the change is in effect, but a restart would lose it: put that "
			       "right, and call ferrule_state_sync",
			       core_error());
		core_log(CORE_LOG_ERROR, "%s", core_error());
	}
	return rc;
}

static int owe_calls(json_object *subsystem)
{
	const struct control_param *subsystem_params =
		CONTROL_PARAMS(CONTROL_PARAM("subsystem", STRING, REQUIRED, "its name"),
			       CONTROL_PARAM("config", ARRAY, REQUIRED, "its calls"));
	const struct control_param *call_params =
		CONTROL_PARAMS(CONTROL_PARAM("method", STRING, REQUIRED, "its name"),
			       CONTROL_PARAM("params", OBJECT, REQUIRED, "its parameters"));
	json_object *calls = json_object_object_get(subsystem, "config");
	int rc = control_params_check(subsystem_params, subsystem);

	for (size_t i = 0; rc == 0 && i < json_object_array_length(calls); i++) {
		json_object *call = json_object_array_get_idx(calls, i);

		if ((rc = control_params_check(call_params, call)) == 0)
			rc = control_saved_owe(control_get_string(call, "method"),
					       json_object_object_get(call, "params"));
	}
	return rc;
}

/* Nothing in the file is passed over, since the next write would then drop it. */
static int load(void)
{
	const struct control_param *root_params = CONTROL_PARAMS(
		CONTROL_PARAM(VERSION_KEY, U32, REQUIRED, "a file that --state-file wrote"),
		CONTROL_PARAM("subsystems", ARRAY, REQUIRED, "the saved calls"),
		CONTROL_PARAM("namespaces", OBJECT, REQUIRED, "the identities of NVMe namespaces"));
	CONTROL_AUTO_PUT json_object *root = NULL;
	int rc = control_config_read(state.path, &root);

	if (rc < 0)
		return rc;

	int64_t version = control_get_int(root, VERSION_KEY, VERSION);

	if (version != VERSION)
		return core_fail(-ENOTSUP,
				 "it has version %ld and this Ferrule reads %d, so use the Ferrule "
				 "that wrote it",
				 version, VERSION);
	if ((rc = control_params_check(root_params, root)) < 0)
		return rc;

	json_object *subsystems = json_object_object_get(root, "subsystems");

	for (size_t i = 0; rc == 0 && i < json_object_array_length(subsystems); i++)
		rc = owe_calls(json_object_array_get_idx(subsystems, i));
	return rc ?: server_identities_load(json_object_object_get(root, "namespaces"));
}

/* The state file is replaced at each change, so the lock is on a file beside it. */
static int take_lock(void)
{
	CORE_AUTO_FREE char *lock_path = with_suffix(".lock");
	CORE_AUTO_FREE char *directory = strdup(state.path);

	if (!lock_path || !directory || !(state.new_path = with_suffix(".new")) ||
	    (state.directory_fd = open(dirname(directory), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) <
		    0 ||
	    (state.lock_fd = open(lock_path, O_RDONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600)) <
		    0)
		return core_fail(
			-errno, "state file %s: %m; put it in a directory that this user may write",
			state.path);
	if (flock(state.lock_fd, LOCK_EX | LOCK_NB) < 0)
		return core_fail(-EBUSY,
				 "state file %s: in use by a running server; stop that one, or use "
				 "another file",
				 state.path);
	return 0;
}

int server_state_open(const char *path)
{
	struct stat file;
	int rc;

	if (!(state.path = realpath(path, NULL) ?: strdup(path)))
		return core_fail(-ENOMEM, "state file %s: out of memory", path);
	if (lstat(state.path, &file) == 0 && !S_ISREG(file.st_mode))
		return core_fail(-EINVAL,
				 "state file %s: it is not a plain file, nor a link to one; give "
				 "another path",
				 path);
	if ((rc = take_lock()) < 0)
		return rc;
	control_saved_set_commit(commit);
	server_identities_enforce();
	if (access(state.path, F_OK) < 0 && errno == ENOENT)
		return 0;
	if ((rc = load()) < 0)
		return core_fail(rc,
				 "state file %s is refused and left as it is: %s. To start afresh, "
				 "move it away",
				 path, core_error());
	return 1;
}

static void post_news(void)
{
	sem_post(&state.news);
}

static void hear(struct bdev_listener *self, const char *name, enum bdev_event event)
{
	if (event == BDEV_EVENT_ADDED)
		post_news();
}

static struct bdev_listener listener = { .notify = hear };

/* A bdev may appear with no call, when a target answers or gains a namespace. */
static void *follow(void *unused)
{
	while (sem_wait(&state.news) < 0 || !__atomic_load_n(&state.stopping, __ATOMIC_RELAXED)) {
		control_saved_catch_up();
		if (save() < 0)
			core_log(CORE_LOG_ERROR, "%s", core_error());
	}
	return NULL;
}

int server_state_start(void)
{
	int rc;

	pthread_mutex_lock(&state.lock);
	state.writable = true;
	pthread_mutex_unlock(&state.lock);
	if ((rc = save()) < 0) {
		/* A full disk is no reason to keep down the guests of a file that is there. */
		if (access(state.path, F_OK) < 0)
			return rc;
		core_log(CORE_LOG_ERROR, "%s", core_error());
	}
	sem_init(&state.news, 0, 1);
	bdev_listener_add(&listener);
	bdev_nvme_set_listed(post_news);
	if ((rc = core_thread_start(&state.thread, "state", follow, NULL)) < 0)
		bdev_listener_remove(&listener);
	state.running = rc == 0;
	return rc;
}

void server_state_stop(void)
{
	if (state.running) {
		bdev_listener_remove(&listener);
		__atomic_store_n(&state.stopping, true, __ATOMIC_RELAXED);
		sem_post(&state.news);
		pthread_join(state.thread, NULL);
		save();
	}

	CORE_LOCK_SCOPE(&state.lock);
	state.writable = false;
}

static int get_state(struct control_call *call)
{
	call->result = json_object_new_object();
	control_set_string(call->result, "file", state.path);
	json_object_object_add(call->result, "unrestored",
			       control_saved_list(NULL, CONTROL_SAVED_OWED));
	return 0;
}

static int sync_state(struct control_call *call)
{
	control_saved_pay(CONTROL_PHASE_OPTIONS, CONTROL_PHASE_LAST);
	return save() ?: get_state(call);
}

/* clang-format off */
const struct control_method server_state_methods[] = {
	{
		.name = "ferrule_state_get",
		.help = "Gives the state `file`, and the saved calls that are `unrestored`, each with its `error`.",
		.run = get_state,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "ferrule_state_sync",
		.help = "Tries the unrestored calls again, writes the state file, and replies as ferrule_state_get.",
		.run = sync_state,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	},
	{ 0 },
};
/* clang-format on */
