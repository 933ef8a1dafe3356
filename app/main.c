/* The ferrule program: its life from start to signal. */
#include <errno.h>
#include <fcntl.h>
#include <locale.h>
#include <poll.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <systemd/sd-daemon.h>
#include <unistd.h>

#include "app/check.h"
#include "app/closer.h"
#include "app/detach.h"
#include "app/flags.h"
#include "app/modules.h"
#include "app/qemu.h"
#include "app/service.h"
#include "app/stop_watch.h"
#include "control/control.h"
#include "core/error.h"
#include "core/succession.h"
#include "nbd/rpc.h"
#include "nvmf_target/rpc.h"
#include "vhost/rpc.h"

#define EXIT_USAGE 2
#define EXIT_NO_TAKEOVER 3 /* the running release has none */
#define CLOSER_WAIT_NS CORE_SEC
#define CLOSER_RETRY_USEC 5000

static struct server_options *const options = &server_options;
static sem_t woken; /* by a signal, or by framework_start_init */
static atomic_bool stop_requested, has_failed;

static void request_stop(int signal_number)
{
	stop_requested = true;
	sem_post(&woken);
}

static void give_up(void)
{
	has_failed = true;
	request_stop(0);
}

static void prepare_process(void)
{
	/* Without SA_RESTART, so that a start which waits on a pipe can be interrupted. */
	struct sigaction stop = { .sa_handler = request_stop };
	struct rlimit files;

	sem_init(&woken, 0, 0);
	sigaction(SIGINT, &stop, NULL);
	sigaction(SIGTERM, &stop, NULL);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	/* Each queue of each guest takes several descriptors. */
	if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
		files.rlim_cur = files.rlim_max;
		setrlimit(RLIMIT_NOFILE, &files);
	}
	/* RPC replies are checked as UTF-8, whatever the user's locale. */
	setlocale(LC_CTYPE, "C.UTF-8");
}

static void wait_for_stop(void)
{
	while (!stop_requested)
		sem_wait(&woken);
	sd_notify(0, "STOPPING=1");
	/* A second signal must not interrupt the drain. */
	signal(SIGINT, SIG_IGN);
	signal(SIGTERM, SIG_IGN);
}

/* As SPDK's, it is never removed. */
static int write_pid_file(const char *path)
{
	CORE_AUTO_CLOSE int fd =
		open(path, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0644);

	if (fd < 0 || dprintf(fd, "%d\n", getpid()) < 0)
		return core_fail(-errno, "pid file %s: %m; give -f a file that this user may write",
				 path);
	return 0;
}

/* A server that was killed loses its descriptors a moment after it is seen to have gone. */
static int listen_rpc_at(const char *path)
{
	uint64_t deadline_ns = core_clock() + CLOSER_WAIT_NS;
	int rc;

	while ((rc = control_rpc_listen(path)) == -EADDRINUSE && core_clock() < deadline_ns &&
	       closer_may_be_at_work(path))
		usleep(CLOSER_RETRY_USEC);
	if (rc == 0)
		closer_close_last(control_rpc_lock_fd());
	return rc;
}

/* Sets *moved_to if the default path was taken, and the socket went beside the first disk's. */
static int listen_rpc(char **moved_to)
{
	const char *usual = getenv("FERRULE_RPC_SOCKET");
	bool may_move = !options->rpc_path && options->disk_count > 0;

	if (!options->rpc_path)
		options->rpc_path = usual && usual[0] ? usual : SERVER_RPC_PATH;

	CORE_AUTO_FREE char *beside =
		may_move ? vhost_socket_path(options->disk_names[0], ".rpc") : NULL;

	if (options->takeover) {
		const char *path =
			beside && access(beside, F_OK) == 0 ? *moved_to = strdup(beside) : NULL;

		return control_takeover_ask(path ?: options->rpc_path)
			       ?: listen_rpc_at(path ?: options->rpc_path);
	}

	int rc = listen_rpc_at(options->rpc_path);

	return rc < 0 && beside && (*moved_to = strdup(beside)) ? listen_rpc_at(beside) : rc;
}

static int add_flags(void)
{
	char place[128];
	int rc = 0;

	for (size_t i = 0; i < options->pool_count && rc == 0; i++) {
		CONTROL_AUTO_PUT json_object *params = control_new_object();
		const char *text = options->pools[i];
		int length = (int)strcspn(text, "=");

		snprintf(place, sizeof(place), "--pool %.*s", CORE_MIN(length, 64), text);
		control_set(params, "name", control_new_text("%.*s", length, text));
		control_set_string(params, "source", text + length + 1);
		rc = control_load_call("ferrule_pool_create", params, CONTROL_FROM_FLAG, place);
	}
	for (size_t i = 0; i < options->disk_count && rc == 0; i++) {
		CONTROL_AUTO_PUT json_object *params = control_new_object();

		snprintf(place, sizeof(place), "--disk %.64s", options->disk_names[i]);
		control_set_string(params, "disk", options->disks[i]);
		rc = control_load_call("ferrule_disk_add", params, CONTROL_FROM_FLAG, place);
	}
	for (size_t i = 0; i < options->export_count && rc == 0; i++) {
		CONTROL_AUTO_PUT json_object *params = control_new_object();
		const char *text = options->exports[i];
		int length = (int)strcspn(text, "=");

		snprintf(place, sizeof(place), "--export %.*s", CORE_MIN(length, 64), text);
		control_set(params, "disk", control_new_text("%.*s", length, text));
		control_set_string(params, "url", text + length + 1);
		rc = control_load_call("ferrule_export_add", params, CONTROL_FROM_FLAG, place);
	}
	return rc < 0 ? core_fail(rc, "%s: %s", place, core_error()) : 0;
}

static void request_init(void)
{
	sem_post(&woken);
}

static int wait_for_init(void)
{
	control_init_hold(request_init);

	int rc = control_rpc_start();

	if (rc < 0)
		return rc;
	core_log(CORE_LOG_NOTICE, "waiting for `ferrulectl rpc framework_start_init`");
	/* Or systemd would never run what is to make that call. */
	sd_notify(0, "READY=1");
	detach_end(EXIT_SUCCESS);
	while (sem_wait(&woken) < 0)
		continue;
	return stop_requested ? -ECANCELED : 0;
}

static int load(void)
{
	if (options->takeover)
		return control_takeover_load(options->state_file, add_flags);

	int exists = options->state_file ? control_state_open(options->state_file) : 0;

	if (exists < 0)
		return exists;
	if (exists) {
		int rc = control_state_load(options->state_file, add_flags);

		if (rc == 0)
			core_log(CORE_LOG_NOTICE, "restoring the state file %s%s%s",
				 options->state_file,
				 options->config ? ", which replaces the config " : "",
				 options->config ?: "");
		return rc;
	}
	if (options->ignore_errors)
		control_config_ignore_errors();
	return options->config ? control_config_load(options->config, add_flags) : add_flags();
}

static int make_disks(void)
{
	int rc = load();

	if (rc == 0 && options->wait_for_rpc)
		rc = control_load_start_options() ?: wait_for_init();
	return rc ?: control_load_start();
}

/* Logs a failure before the clean-up after it can replace the message. */
static int report(int rc)
{
	if (rc < 0)
		core_log(CORE_LOG_ERROR, "%s", core_error());
	return rc;
}

static int start_afresh(void)
{
	core_fresh_start_set(core_clock());
	return (options->pid_file ? write_pid_file(options->pid_file) : 0) ?: make_disks()
		       ?: options->state_file ? control_state_start() : 0;
}

static bool is_stop_requested(void)
{
	return stop_requested;
}

/* Once guests depend on this process, a file that cannot be written does not end it. */
static int take_over(void)
{
	int rc = make_disks() ?: control_takeover_commit(is_stop_requested);

	if (rc < 0)
		return rc;
	control_takeover_finish();
	options->takeover = false;
	if (options->pid_file)
		report(write_pid_file(options->pid_file));
	if (options->state_file)
		report(control_state_start());
	return 0;
}

/* What this process has opened is still its predecessor's, so nothing is tidied up. */
static _Noreturn void leave_standby(int rc)
{
	int status = rc == -EPROTONOSUPPORT ? EXIT_NO_TAKEOVER : EXIT_FAILURE;

	control_takeover_give_up();
	core_log(CORE_LOG_ERROR, "cannot take over: %s", core_error());
	core_log_flush();
	detach_end(status);
	_exit(status);
}

/* QEMU gets arguments only for the disks that have sockets. */
static void drop_disks_without_socket(void)
{
	CONTROL_LOCK_SCOPE();
	size_t count = 0;

	for (size_t i = 0; i < options->disk_count; i++) {
		char *name = options->disk_names[i];

		options->disk_names[i] = NULL;
		if (control_object_find(NULL, VHOST_NOUN, name))
			options->disk_names[count++] = name;
		else
			free(name);
	}
	options->disk_count = count;
}

/* Not through `stdout`: exit() would wait for that stream, if nobody reads it. */
static void print_qemu_args(const char *reconnect)
{
	CORE_AUTO_FREE char *line = NULL;
	size_t length = 0;
	FILE *stream = open_memstream(&line, &length);

	if (!stream)
		return;
	qemu_print_arguments(options->disk_names, options->disk_count, reconnect, stream);
	fclose(stream);
	for (ssize_t done = 0, step = 0; done < (ssize_t)length && step >= 0; done += step)
		step = write(STDOUT_FILENO, line + done, length - done);
}

static int start_serving(void)
{
	CORE_AUTO_FREE char *moved_to = NULL;
	int rc;

	control_methods_expose(options->rpcs_allowed);
	control_set_starting(true);
	if ((!options->no_rpc && (rc = listen_rpc(&moved_to)) < 0) ||
	    (options->metrics && (rc = control_metrics_listen(options->metrics)) < 0) ||
	    (rc = (options->takeover ? take_over : start_afresh)()) < 0 ||
	    (options->metrics && (rc = control_metrics_start()) < 0))
		return rc;
	control_set_starting(false);
	drop_disks_without_socket();

	if (moved_to)
		core_log(CORE_LOG_NOTICE, "%s is taken, so this server's RPC socket is %s",
			 options->rpc_path, moved_to);
	core_log(CORE_LOG_NOTICE, "Ferrule v" FERRULE_VERSION " is ready, with RPC on %s%s",
		 options->no_rpc ? "no socket" : moved_to ?: options->rpc_path,
		 options->disk_count ? "; give QEMU these arguments, with the guest's memory size "
				      "for each 1G:"
				    : "");
	if (poll(&(struct pollfd){ STDERR_FILENO, POLLOUT, 0 }, 1, 0) > 0)
		core_log_flush();
	if (options->disk_count)
		qemu_find_reconnect_option(print_qemu_args);
	if (!options->no_rpc && !options->wait_for_rpc && (rc = control_rpc_start()) < 0)
		return rc;
	service_announce_ready();
	detach_end(EXIT_SUCCESS);
	return 0;
}

static int run(void)
{
	int rc;

	if ((rc = vhost_socket_dir_set(options->socket_dir)) < 0 ||
	    (rc = core_start(&options->cores)) < 0)
		return report(rc);
	if (options->check) {
		rc = report(control_start() ?: server_check(add_flags));
		control_stop();
		core_stop();
		return rc;
	}
	control_load_on_late_failure(give_up);
	rc = control_start() ?: start_serving();
	if (options->takeover)
		leave_standby(rc);
	control_init_end(rc == 0);
	if (rc == -ECANCELED && stop_requested)
		rc = 0;
	if (report(rc) == 0)
		wait_for_stop();
	if (has_failed)
		rc = -EIO;
	stop_watch_start(rc < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
	vhost_announce_stop();
	control_metrics_stop();
	control_rpc_stop();
	control_state_stop();
	if (!control_stop()) {
		core_log(CORE_LOG_WARNING,
			 "some storage has still not opened; stopping without it");
		core_log_flush();
		_exit(rc < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
	}
	stop_watch_stop();
	core_stop();
	return rc;
}

int main(int argc, char **argv)
{
	core_error_name_server_user();
	app_modules_add();
	control_module_add(&vhost_control_module);
	control_module_add(&nvmf_target_module);
	control_module_add(&nbd_control_module);

	int rc = report(server_flags_parse(argc, argv));

	if (rc != 0)
		return rc < 0 ? EXIT_USAGE : EXIT_SUCCESS;
	options->wait_for_rpc &= !options->takeover; /* the running server has had that call */
	if (options->detach && !options->check && report(detach_start(argv)) < 0)
		return EXIT_FAILURE;
	prepare_process();
	if (!options->check)
		service_start();
	if (report(closer_start()) < 0)
		return EXIT_FAILURE;
	rc = run();
	closer_stop();
	detach_end(rc < 0 ? EXIT_FAILURE : EXIT_SUCCESS);
	return rc < 0 ? EXIT_FAILURE : EXIT_SUCCESS;
}
