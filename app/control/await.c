#include "app/control/await.h"

#include <errno.h>
#include <semaphore.h>
#include <stdlib.h>

#include "app/control/nvme.h"
#include "app/control/record.h"
#include "app/control/saved.h"

#define LAYERS_MAX 64 /* deeper than any stack: layers may name each other in a circle */

static bool is_starting;

static struct {
	pthread_mutex_t lock; /* held while deferred calls run, which keeps them in order */
	json_object *calls;   /* [method, params] pairs */
	pthread_t thread;
	sem_t news;
	bool running;
	bool stopping;
} await = { .lock = PTHREAD_MUTEX_INITIALIZER };

void control_set_starting(bool starting)
{
	__atomic_store_n(&is_starting, starting, __ATOMIC_RELAXED);
}

bool control_is_starting(void)
{
	return __atomic_load_n(&is_starting, __ATOMIC_RELAXED);
}

bool control_bdev_is_expected(const char *name)
{
	CORE_AUTO_FREE char *base = NULL;

	for (int depth = 0; name && depth < LAYERS_MAX; depth++) {
		if (control_nvme_expects(name) || control_saved_makes(name, CONTROL_SAVED_OWED))
			return true;

		char *lower = control_record_base(name);

		free(base);
		name = base = lower;
	}
	return false;
}

static const char *subject_of(json_object *params)
{
	return control_get_string(params, "name") ?: control_get_string(params, "delay_bdev_name");
}

int control_call_or_defer(const char *method, json_object *params)
{
	json_object *call, *copy = NULL;

	if (!subject_of(params) || !control_bdev_is_expected(subject_of(params)))
		return control_method_call(method, params);
	if (json_object_deep_copy(params, &copy, NULL) < 0 || !(call = json_object_new_array()))
		return core_fail(-ENOMEM, "%s: out of memory", method);
	control_append_string(call, method);
	json_object_array_add(call, copy);
	/* If it is a call that is saved, a state file written meanwhile must have it. */
	control_saved_owe(method, params);
	pthread_mutex_lock(&await.lock);
	json_object_array_add(await.calls, call);
	pthread_mutex_unlock(&await.lock);
	control_await_catch_up();
	return 0;
}

void control_await_catch_up(void)
{
	control_records_make_layers();

	CORE_LOCK_SCOPE(&await.lock);
	for (size_t i = 0; i < json_object_array_length(await.calls);) {
		json_object *call = json_object_array_get_idx(await.calls, i);
		const char *method = json_object_get_string(json_object_array_get_idx(call, 0));
		json_object *params = json_object_array_get_idx(call, 1);
		CORE_CLEANUP(bdev_put_at) struct bdev *bdev = bdev_find(subject_of(params));

		if (!bdev) {
			i++;
			continue;
		}
		if (control_method_call(method, params) < 0)
			core_log(CORE_LOG_ERROR, "%s: %s", method, core_error());
		json_object_array_del_idx(await.calls, i, 1);
	}
}

static void hear(struct bdev_listener *self, const char *name, enum bdev_event event)
{
	if (event == BDEV_EVENT_ADDED)
		sem_post(&await.news);
}

static struct bdev_listener listener = { .notify = hear };

static void *follow(void *unused)
{
	while (!__atomic_load_n(&await.stopping, __ATOMIC_RELAXED))
		if (sem_wait(&await.news) == 0)
			control_await_catch_up();
	return NULL;
}

int control_await_start(void)
{
	CORE_LOCK_SCOPE(&await.lock);
	int rc;

	if (await.running)
		return 0;
	if (!await.calls && !(await.calls = json_object_new_array()))
		return core_fail(-ENOMEM, "out of memory");
	sem_init(&await.news, 0, 0);
	if ((rc = core_thread_start(&await.thread, "await", follow, NULL)) < 0)
		return rc;
	bdev_listener_add(&listener);
	await.running = true;
	return 0;
}

void control_await_stop(void)
{
	if (await.running) {
		bdev_listener_remove(&listener);
		__atomic_store_n(&await.stopping, true, __ATOMIC_RELAXED);
		sem_post(&await.news);
		pthread_join(await.thread, NULL);
	}
	json_object_put(await.calls);
}
