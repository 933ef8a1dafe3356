/* --state-file: the objects, kept on disk so that a restart serves the same disks. */
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "control/internal.h"
#include "core/succession.h"

#define SPARE_BYTES (64 * CORE_KIB)
#define BLOCK_BYTES (4 * CORE_KIB) /* what rounding may add to a file */
#define LOCK_KEY "state lock"
#define SYNC_GRACE_NS (10 * CORE_SEC)

static struct {
	char *path; /* with links followed, which a rename would replace */
	char *new_path;
	int directory_fd;
	int lock_fd;

	/* Taken before the objects' lock, so that an older print never overwrites a newer. */
	pthread_mutex_t lock;
	int new_fd;  /* the next file, with room reserved */
	size_t size; /* of the last file that was written */
	char *written;
	bool is_paused;		 /* so a takeover holds the lock */
	bool is_in_doubt;	 /* the last save failed at its rename, or after it */
	atomic_int error;	 /* of the last save that failed, until one succeeds */
	atomic_bool has_changes; /* by calls, with no file to keep them */

	pthread_t thread;
	sem_t news;
	atomic_bool running; /* the start has ended, so the file may be written */
	atomic_bool ended;   /* its last version has been written, or is being */
} state = { .directory_fd = -1, .lock_fd = -1, .new_fd = -1, .lock = PTHREAD_MUTEX_INITIALIZER };

bool control_state_is_kept(void)
{
	return state.path != NULL;
}

const char *control_state_path(void)
{
	return state.path;
}

bool control_state_save_fails(void)
{
	return state.error != 0;
}

/* ---- Writing ---- */

/* Returns false only if there is no such room. */
static bool reserve(size_t size)
{
	return fallocate(state.new_fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)size) == 0 ||
	       (errno != ENOSPC && errno != EDQUOT);
}

/* So that a full file system does not refuse the very call that would make room on it. */
static void open_next_file(void)
{
	core_close(&state.new_fd);
	unlink(state.new_path);
	state.new_fd = open(state.new_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
	if (state.new_fd >= 0 && !reserve(state.size + SPARE_BYTES))
		reserve(state.size);
}

/* A crash at any point leaves the old file or the new one, whole. */
static int replace_file(const char *text)
{
	size_t size = strlen(text) + 1;

	if (size > CONTROL_FILE_MAX_MIB * CORE_MIB)
		return -EFBIG;
	if (state.new_fd < 0 || access(state.new_path, F_OK) < 0)
		open_next_file();
	if (state.new_fd < 0)
		return -errno;
	/* The file may grow only if the room for the next can grow by as much. */
	if (state.size && size > state.size && !reserve(2 * size - state.size + BLOCK_BYTES))
		return -errno;

	bool is_whole = dprintf(state.new_fd, "%s\n", text) >= 0 &&
			ftruncate(state.new_fd, (off_t)size) == 0 && fsync(state.new_fd) == 0;
	bool done = is_whole && rename(state.new_path, state.path) == 0 &&
		    fsync(state.directory_fd) == 0;
	int rc = done ? 0 : -errno;

	state.is_in_doubt = is_whole && !done;
	if (done)
		state.size = size;
	open_next_file();
	return rc;
}

static int save(const struct control_call *call)
{
	CONTROL_AUTO_PUT json_object *root = control_new_object();

	state.is_in_doubt = false;
	control_set_int(root, CONTROL_STATE_KEY, CONTROL_STATE_VERSION);
	pthread_mutex_lock(&control_lock);
	control_print_state(root, call);
	pthread_mutex_unlock(&control_lock);

	const char *text = control_json_check_memory() < 0
				   ? NULL
				   : control_json_format(root, JSON_C_TO_STRING_PRETTY |
								       JSON_C_TO_STRING_SPACED);

	if (text && state.written && strcmp(text, state.written) == 0)
		return 0;

	int rc = text ? replace_file(text) : -ENOMEM;

	state.error = rc;
	free(state.written);
	state.written = rc == 0 ? strdup(text) : NULL;
	return rc < 0 ? core_fail(rc, "state file %s: cannot write it: %s", state.path,
				  strerror(-rc))
		      : 0;
}

int control_state_commit(struct control_call *call)
{
	CORE_LOCK_SCOPE(&state.lock);
	bool can_save = state.running;
	int rc = can_save ? save(call) : 0;

	if (!can_save && state.ended)
		return core_fail(-ESHUTDOWN, "the server is stopping; nothing has changed");
	if (rc < 0) {
		core_error_set("%s; nothing has changed: put that right, and call again",
			       core_error());
		core_log(CORE_LOG_ERROR, "%s", core_error());
		call->save_failed = true;
		call->save_is_in_doubt = state.is_in_doubt;
		control_state_touch(); /* the rename may have been made, and only its sync failed */
		return rc;
	}
	if (!state.path && call->origin == CONTROL_FROM_CALL && call->object_count)
		state.has_changes = true;
	if (call->saved)
		call->saved(call);
	pthread_mutex_lock(&control_lock);
	control_call_commit(call);
	pthread_mutex_unlock(&control_lock);
	return 0;
}

static int save_now(void)
{
	CORE_LOCK_SCOPE(&state.lock);

	return state.path ? save(NULL) : 0;
}

void control_state_touch(void)
{
	if (state.running)
		sem_post(&state.news);
}

/* Saves what changes with no call, such as a namespace that appears or a guest that connects. */
static void *follow(void *unused)
{
	for (bool failed = false; state.running;) {
		if (failed)
			sem_timedwait(&state.news, &(struct timespec){ time(NULL) + 2, 0 });
		else
			sem_wait(&state.news);
		while (sem_trywait(&state.news) == 0)
			continue;

		int rc = save_now();

		if (rc < 0 && !failed)
			core_log(CORE_LOG_ERROR, "%s; trying again", core_error());
		failed = rc < 0;
	}
	return NULL;
}

int control_state_pause(uint64_t deadline_ns)
{
	while (pthread_mutex_trylock(&state.lock) != 0) {
		if (core_clock() > deadline_ns)
			return core_fail(-EBUSY, "state file %s: its file system does not answer",
					 state.path);
		usleep(1000);
	}
	state.is_paused = true;
	return 0;
}

void control_state_resume(void)
{
	if (!state.is_paused)
		return;
	state.is_paused = false;
	pthread_mutex_unlock(&state.lock);
}

/* ---- Opening and closing ---- */

static char *with_suffix(const char *suffix)
{
	char *path;

	return asprintf(&path, "%s%s", state.path, suffix) < 0 ? NULL : path;
}

static int inherit_lock(const char *lock_path)
{
	struct stat theirs, ours;

	state.lock_fd = core_inherited(LOCK_KEY);
	if (fstat(state.lock_fd, &theirs) < 0 || stat(lock_path, &ours) < 0 ||
	    theirs.st_dev != ours.st_dev || theirs.st_ino != ours.st_ino)
		return core_fail(
			-EINVAL,
			"the running server does not have the state file %s; give the same "
			"flags",
			state.path);
	return 0;
}

static int fail_directory(void)
{
	return core_fail(-errno,
			 "state file %s: %m; put it in a directory that this user may write",
			 state.path);
}

static bool exists(void)
{
	return access(state.path, F_OK) == 0 || errno != ENOENT;
}

/* The state file is replaced at each change, so the lock is on a file beside it. */
static int take_lock(void)
{
	CORE_AUTO_FREE char *lock_path = with_suffix(".lock");
	CORE_AUTO_FREE char *directory = strdup(state.path);

	if (lock_path && core_standby_for() && inherit_lock(lock_path) < 0)
		return -EINVAL;
	if (!lock_path || !directory || !(state.new_path = with_suffix(".new")) ||
	    (state.directory_fd = open(dirname(directory), O_RDONLY | O_DIRECTORY | O_CLOEXEC)) <
		    0 ||
	    (state.lock_fd < 0 &&
	     (state.lock_fd = open(lock_path, O_RDONLY | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0600)) <
		     0))
		return fail_directory();
	if (flock(state.lock_fd, LOCK_EX | LOCK_NB) < 0)
		return core_fail(-EBUSY,
				 "state file %s: in use by a running server; stop that one, or use "
				 "another file",
				 state.path);
	core_offer(state.lock_fd, LOCK_KEY);
	return 0;
}

int control_state_find(const char *path)
{
	struct stat file;

	if (!(state.path = realpath(path, NULL) ?: strdup(path)))
		return control_fail_memory();
	if (lstat(state.path, &file) == 0 && !S_ISREG(file.st_mode))
		return core_fail(-EINVAL,
				 "state file %s: it is not a plain file, nor a link to one; give "
				 "another path",
				 path);

	CORE_AUTO_FREE char *directory = strdup(state.path);

	if (!directory)
		return control_fail_memory();
	if (eaccess(dirname(directory), W_OK | X_OK) < 0)
		return fail_directory();
	return exists();
}

int control_state_open(const char *path)
{
	int rc = control_state_find(path);

	return rc < 0 ? rc : take_lock() ?: exists();
}

int control_state_start(void)
{
	int rc = save_now();

	/* A full disk is no reason to keep down the guests of a file that is there. */
	if (rc < 0 && access(state.path, F_OK) < 0) {
		unlink(state.new_path);
		return rc;
	}
	sem_init(&state.news, 0, 1);
	state.running = true;
	if ((rc = core_thread_start(&state.thread, "state", follow, NULL)) < 0)
		state.running = false;
	return rc;
}

void control_state_stop(void)
{
	if (!state.running)
		return;
	state.ended = true;
	state.running = false;
	sem_post(&state.news);
	pthread_join(state.thread, NULL);
	save_now();
	unlink(state.new_path);
}

/* ---- Methods ---- */

/* After a takeover, what calls made in the predecessor is known only by its origin. */
static bool has_unkept_changes(void)
{
	CONTROL_FOREACH_OBJECT(object)
		if (object->origin == CONTROL_FROM_STATE)
			return true;
	return state.has_changes;
}

static int get_state(struct control_call *call)
{
	CONTROL_LOCK_SCOPE();
	int error = state.error;

	call->result = control_new_object();
	control_set_string(call->result, "file", state.path);
	control_set_bool(call->result, "unsaved", state.path ? error : has_unkept_changes());
	control_set_string(call->result, "error", error ? strerrordesc_np(-error) : NULL);
	control_set(call->result, "unrestored", control_print_unrestored());
	return 0;
}

static int sync_state(struct control_call *call)
{
	pthread_mutex_lock(&control_lock);
	CONTROL_FOREACH_OBJECT(object)
		if (object->state == CONTROL_FAILED)
			object->since_ns = 0;
	pthread_mutex_unlock(&control_lock);
	control_objects_settle(SYNC_GRACE_NS);
	return (state.running ? save_now() : 0) ?: get_state(call);
}

/* clang-format off */
const struct control_method control_state_methods[] = {
	{
		.name = "ferrule_state_get",
		.help = "Gives the state `file`, and the saved calls that are `unrestored`, each with its `error`. It is `unsaved` if calls have changed a server that has no such file, or while writing the file fails with `error`.",
		.run = get_state,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	}, {
		.name = "ferrule_state_sync",
		.help = "Tries the unrestored calls again now, writes the state file, and replies as ferrule_state_get.",
		.run = sync_state,
		.params_code = CONTROL_INVALID_PARAMS,
		.params = CONTROL_NO_PARAMS,
	},
	{ 0 },
};
/* clang-format on */
