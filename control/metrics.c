/* --metrics: an HTTP server on a thread of its own, which no client can hold up. */
#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#include "control/internal.h"
#include "core/succession.h"

#define IDLE_SECONDS 10
#define REQUEST_MAX 8192
/* About 128 clients, so that they cannot use up the descriptors that guests need. */
#define EVENTS_MAX 256
#define PAUSE_US 100000

static struct {
	struct event_base *base;
	struct evhttp *http;
	struct evconnlistener *listener; /* `http` owns it */
	struct event *stop;
	struct event *resume;
	int stop_fd;
	pthread_t thread;
	bool running;
} metrics = { .stop_fd = -1 };

static void serve_page(struct evhttp_request *request, void *arg)
{
	CORE_AUTO_FREE char *text = NULL;
	size_t size;
	FILE *out = open_memstream(&text, &size);

	if (!out || (control_page_write(out) | fclose(out)) != 0 || !text ||
	    evbuffer_add(evhttp_request_get_output_buffer(request), text, size) < 0) {
		evhttp_send_error(request, HTTP_INTERNAL, NULL);
		return;
	}
	evhttp_add_header(evhttp_request_get_output_headers(request), "Content-Type",
			  "text/plain; version=0.0.4; charset=utf-8");
	evhttp_send_reply(request, HTTP_OK, "OK", NULL);
}

static bool is_crowded(void)
{
	return event_base_get_num_events(metrics.base, EVENT_BASE_COUNT_ADDED) > EVENTS_MAX;
}

static void pause_accepting(struct evconnlistener *listener, void *arg)
{
	evconnlistener_disable(listener);
	evtimer_add(metrics.resume, &(struct timeval){ .tv_usec = PAUSE_US });
}

static void resume_accepting(evutil_socket_t fd, short events, void *arg)
{
	if (is_crowded())
		pause_accepting(metrics.listener, NULL);
	else
		evconnlistener_enable(metrics.listener);
}

static struct bufferevent *welcome(struct event_base *base, void *arg)
{
	struct bufferevent *client = bufferevent_socket_new(base, -1, 0);

	/* Or a client that sends on while it reads nothing would fill our memory. */
	if (client)
		bufferevent_setwatermark(client, EV_READ, 0, 2 * (size_t)REQUEST_MAX);
	if (is_crowded())
		pause_accepting(metrics.listener, NULL);
	return client;
}

static void stop_loop(evutil_socket_t fd, short events, void *arg)
{
	event_base_loopbreak(metrics.base);
}

static void *run_loop(void *arg)
{
	event_base_dispatch(metrics.base);
	return NULL;
}

static struct evconnlistener *listen_at(const struct sockaddr *address, int length)
{
	unsigned flags = LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC | LEV_OPT_REUSEABLE;
	int fd = core_inherited_port(address);

	return fd >= 0 ? evconnlistener_new(metrics.base, NULL, NULL, flags, 0, fd)
		       : evconnlistener_new_bind(metrics.base, NULL, NULL, flags, SOMAXCONN,
						 address, length);
}

/* Returns the length of the address. */
static int parse_address(const char *text, struct sockaddr_storage *address)
{
	const char *port = text + (strncasecmp(text, "localhost:", 10) == 0 ? 10 : text[0] == ':');
	CORE_AUTO_FREE char *whole = NULL;
	int length = sizeof(*address);

	/* A bare port stays on this host. ":PORT" is on every address, as in Prometheus's own. */
	if (!port[strspn(port, "0123456789")] &&
	    asprintf(&whole, "%s:%s", text[0] == ':' ? "0.0.0.0" : "127.0.0.1", port) < 0) {
		whole = NULL;
		return control_fail_memory();
	}
	/* Both families have the port in the same place. */
	if (evutil_parse_sockaddr_port(whole ?: text, (struct sockaddr *)address, &length) < 0 ||
	    !((struct sockaddr_in *)address)->sin_port)
		return core_fail(
			-EINVAL,
			"--metrics %s is not a port, or an IP address and a port; write one "
			"such as 9100, 0.0.0.0:9100 or [::1]:9100",
			text);
	return length;
}

int control_metrics_check(const char *text)
{
	return parse_address(text, &(struct sockaddr_storage){ 0 }) < 0 ? -EINVAL : 0;
}

int control_metrics_listen(const char *text)
{
	struct sockaddr_storage address;
	int length = parse_address(text, &address);

	if (length < 0)
		return length;
	if ((metrics.stop_fd = eventfd(0, EFD_CLOEXEC)) < 0 || !(metrics.base = event_base_new()) ||
	    !(metrics.http = evhttp_new(metrics.base)) ||
	    !(metrics.stop = event_new(metrics.base, metrics.stop_fd, EV_READ, stop_loop, NULL)) ||
	    !(metrics.resume = evtimer_new(metrics.base, resume_accepting, NULL)) ||
	    !(metrics.listener = listen_at((struct sockaddr *)&address, length)) ||
	    !evhttp_bind_listener(metrics.http, metrics.listener))
		return core_fail(-errno,
				 "--metrics %s: %m; give a free port on an address of this host",
				 text);
	core_offer_port(evconnlistener_get_fd(metrics.listener));
	event_add(metrics.stop, NULL);
	evconnlistener_set_error_cb(metrics.listener, pause_accepting);
	evhttp_set_bevcb(metrics.http, welcome, NULL);
	evhttp_set_timeout(metrics.http, IDLE_SECONDS);
	evhttp_set_max_headers_size(metrics.http, REQUEST_MAX);
	evhttp_set_max_body_size(metrics.http, 0);
	evhttp_set_allowed_methods(metrics.http, EVHTTP_REQ_GET);
	evhttp_set_cb(metrics.http, "/metrics", serve_page, NULL);
	return 0;
}

int control_metrics_start(void)
{
	int rc = core_thread_start(&metrics.thread, "metrics", run_loop, NULL);

	metrics.running = rc == 0;
	return rc;
}

void control_metrics_stop(void)
{
	if (metrics.running) {
		eventfd_write(metrics.stop_fd, 1);
		pthread_join(metrics.thread, NULL);
	}
	if (metrics.http)
		evhttp_free(metrics.http);
	if (metrics.resume)
		event_free(metrics.resume);
	if (metrics.stop)
		event_free(metrics.stop);
	if (metrics.base)
		event_base_free(metrics.base);
	core_close(&metrics.stop_fd);
}
