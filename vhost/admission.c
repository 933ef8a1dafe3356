#include "vhost/admission.h"

#include "vhost/device.h"

#define RETRY_NS (200 * CORE_MSEC)

/* This bit of an identity is clear in the inflight area while the image is truncated or fenced. */
#define WHOLE 1ULL

#define OR_ACCEPT "`ferrulectl accept DISK`"

/* A wait that ends by itself in a moment, and is not reported. */
static const char brief[] = "";
static const char substituted[] =
	"the image at its path is not the one that the guest runs on; move that one back, or shut "
	"the guest down and start it; if this is an exact copy, run " OR_ACCEPT;
static const char doubtful[] =
	"its image was replaced, and the guest has run before, on either; move the old one back, "
	"or "
	"shut the guest down and start it; if it ran on the new one, run " OR_ACCEPT;
static const char cut_off[] =
	"its image was truncated while the guest ran, or its server was fenced; shut the guest "
	"down, restore a truncated image, and start the guest; if nobody else has written a fenced "
	"one, run " OR_ACCEPT;
static const char rewritten[] =
	"its image was truncated or copied over, and the guest has run before; shut the guest "
	"down, restore the image, and start the guest; if the file is now right for it, "
	"run " OR_ACCEPT;
static const char missing[] = "its image is no longer at its path; put it back, or restore it";
static const char shared[] =
	"its image has changed, and another guest still runs on the old one; shut that guest down";
static const char silent[] = "its storage does not answer; check the mount or the device";

/* ---- What the front end shows ---- */

static bool has_running_queue(const struct vhost_device *device)
{
	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++)
		if (device->rings[i] && device->rings[i]->queue)
			return true;
	return false;
}

/* Counts the rings that it has started, and finds whether any has been used. */
static unsigned survey_rings(const struct vhost_device *device, bool *used)
{
	unsigned count = 0;

	for (unsigned i = 0; i < VHOST_MAX_QUEUES; i++) {
		const struct vhost_vring *ring = device->rings[i];

		if (!ring || ring->kick_fd < 0 || !ring->has_addresses)
			continue;

		const volatile uint8_t *index = vhost_memory_from_user(
			device->memory, ring->addresses.used + offsetof(struct vring_used, idx), 2);

		*used |= index && (index[0] || index[1]);
		count++;
	}
	return count;
}

static volatile struct vhost_inflight_region *region_at(const struct vhost_device *device,
							unsigned queue)
{
	return (void *)((char *)device->inflight->addr +
			queue * vhost_inflight_region_size(device->inflight_entries));
}

static bool has_used_area(const struct vhost_device *device)
{
	for (unsigned i = 0; device->inflight && i < device->inflight_queues; i++)
		if (region_at(device, i)->version != 0)
			return true;
	return false;
}

/*
 * The area keeps the image's id, lowest byte first, in the padding of its first three entries. Even
 * the smallest region has room for those.
 */
static volatile uint8_t *id_byte(const struct vhost_device *device, unsigned index)
{
	return &region_at(device, 0)->entries[index / 4].padding[index % 4];
}

static struct bdev_image_id read_id(const struct vhost_device *device)
{
	struct bdev_image_id id = { 0 };

	for (unsigned i = 0; i < 8; i++)
		id.identity |= (uint64_t)*id_byte(device, i) << 8 * i;
	for (unsigned i = 0; i < 4; i++)
		id.path |= (uint32_t)*id_byte(device, 8 + i) << 8 * i;
	return id;
}

/* The path goes last, so that half an id is none. */
static void write_id(const struct vhost_device *device, struct bdev *image)
{
	struct bdev_image_id id = image ? bdev_image_get_id(image) : (struct bdev_image_id){ 0 };

	if (image && bdev_image_is_cut(image))
		id.identity &= ~WHOLE;
	for (unsigned i = 0; i < 8; i++)
		*id_byte(device, i) = (uint8_t)(id.identity >> 8 * i);
	for (unsigned i = 0; i < 4; i++)
		*id_byte(device, 8 + i) = (uint8_t)(id.path >> 8 * i);
}

/* ---- The decision. Each function returns why the guest must wait, or NULL. ---- */

/* Another path is the operator's own command, so what the guest had there is of no account. */
static uint64_t identity_at(struct bdev_image_id id, uint32_t path)
{
	return id.path == path ? id.identity : 0;
}

static enum bdev_image_state look(struct vhost_admission *admission, struct bdev *image)
{
	uint64_t asked_ns = admission->asked_ns ?: core_clock();
	enum bdev_image_state state = bdev_image_look(image, asked_ns);

	admission->asked_ns = state == BDEV_IMAGE_SILENT ? asked_ns : 0;
	return state;
}

static bool reopen(struct vhost_device *device, struct bdev *image)
{
	vhost_admission_end(&device->admission);
	if (!bdev_image_reopen(image))
		return false;
	core_log(CORE_LOG_NOTICE, "disk %s: opening the image that is now at its path",
		 device->disk->name);
	return true;
}

static const char *judge_running(struct vhost_device *device, struct bdev *image)
{
	const struct vhost_admission *admission = &device->admission;
	struct bdev_image_id open = bdev_image_get_id(image);
	uint64_t own = has_used_area(device) ? identity_at(read_id(device), open.path) : 0;

	if (bdev_image_was_fenced(image)) /* its last server may never have known */
		own &= ~WHOLE;
	own = own ?: identity_at(admission->own, open.path);
	if (own == open.identity)
		return NULL;

	/* A guest that was saved, or has migrated, cannot show what it ran on. */
	uint64_t likely = own ?: identity_at(admission->last->id, open.path);
	enum bdev_image_state state = look(&device->admission, image);

	if ((own | WHOLE) == open.identity && state != BDEV_IMAGE_SILENT)
		return bdev_image_is_cut(image) ? NULL : cut_off;
	if (likely && (likely | WHOLE) != open.identity) {
		if (state == BDEV_IMAGE_REPLACED) /* perhaps by its own */
			reopen(device, image);
		return substituted;
	}
	if (state == BDEV_IMAGE_SILENT)
		return silent;
	if (state == BDEV_IMAGE_TRUNCATED)
		return rewritten;
	return state == BDEV_IMAGE_REPLACED ? doubtful : NULL;
}

/* Rings start one by one, so a guest is taken for fresh only once it is `settled` in that. */
static const char *judge_fresh(struct vhost_device *device, struct bdev *image, bool settled)
{
	struct bdev_image_id open = bdev_image_get_id(image);
	uint64_t last = identity_at(device->admission.last->id, open.path);
	enum bdev_image_state state = look(&device->admission, image);
	bool loses_nothing = vhost_device_is_read_only(device);

	if (state == BDEV_IMAGE_SILENT)
		return silent;
	if (state == BDEV_IMAGE_INTACT)
		return settled || !last || last == open.identity ? NULL : brief;
	if (!settled)
		return brief;
	/* The open file may be the last copy, so it is kept until there is another. */
	if (state == BDEV_IMAGE_GONE)
		return loses_nothing || device->admission.accepted ? NULL : missing;
	if (reopen(device, image))
		return brief;
	/* A cut image would give it errors, and its pin would keep the cut there. */
	return loses_nothing && !bdev_image_is_cut(image) ? NULL : shared;
}

static const char *judge(struct vhost_device *device, struct bdev *image)
{
	struct vhost_admission *admission = &device->admission;
	bool has_run = has_used_area(device);
	unsigned rings = survey_rings(device, &has_run);
	bool settled = rings == admission->rings_seen;

	if (!admission->rings_seen) /* it came too late for the wait that it was meant for */
		admission->accepted = false;
	admission->rings_seen = rings;
	if (bdev_image_is_reopening(image))
		return brief;
	return has_run && !admission->accepted ? judge_running(device, image)
					       : judge_fresh(device, image, settled);
}

static const char *give(struct vhost_device *device, struct bdev *image)
{
	struct vhost_admission *admission = &device->admission;
	struct vhost_last_image *last = admission->last;
	struct bdev_image_id id = bdev_image_get_id(image);

	if (!bdev_image_pin(image))
		return brief;
	vhost_admission_end(admission);
	admission->pinned = bdev_get(image);
	admission->own = id;
	if (device->inflight)
		write_id(device, image);
	if (last->changed && identity_at(last->id, id.path) != id.identity)
		last->changed(device->disk->name, id);
	last->id = id;
	return NULL;
}

static void stop_waiting(struct vhost_admission *admission)
{
	admission->cause = admission->logged = NULL;
	admission->asked_ns = admission->rings_seen = 0;
	admission->accepted = false;
}

bool vhost_admit(struct vhost_device *device)
{
	struct vhost_admission *admission = &device->admission;
	CORE_CLEANUP(bdev_put_at) struct bdev *image = bdev_image_find(device->bdev);

	if (!image || has_running_queue(device))
		return true;
	if (admission->retry_ns)
		return false;

	const char *cause = judge(device, image) ?: give(device, image);

	if (!cause) {
		if (admission->logged)
			core_log(CORE_LOG_NOTICE, "disk %s: its guest goes on", device->disk->name);
		stop_waiting(admission);
		return true;
	}
	admission->retry_ns = core_clock() + RETRY_NS;
	admission->cause = cause == brief ? NULL : cause;
	if (cause != brief && cause != admission->logged &&
	    core_ratelimit_pass(device->log_limit)) {
		core_log(CORE_LOG_ERROR, "disk %s: its guest waits: %s", device->disk->name, cause);
		admission->logged = cause;
	}
	return false;
}

void vhost_admission_follow_move(struct vhost_device *device)
{
	struct vhost_admission *admission = &device->admission;
	CORE_CLEANUP(bdev_put_at) struct bdev *image = bdev_image_find(device->bdev);
	bool has_left = admission->pinned && bdev_image_has_moved(admission->pinned);

	if (has_left) {
		vhost_admission_end(admission);
		admission->own = admission->last->id = (struct bdev_image_id){ 0 };
		if (device->inflight)
			write_id(device, NULL);
	}
	if (image && !admission->pinned && (has_left || has_running_queue(device)))
		give(device, image);
}

void vhost_admission_note_cut(struct vhost_device *device)
{
	const struct vhost_admission *admission = &device->admission;
	struct bdev_info info;

	if (!admission->pinned || !device->inflight)
		return;
	bdev_get_info(admission->pinned, &info);
	if (!info.deleted && (read_id(device).identity | WHOLE) == admission->own.identity)
		write_id(device, admission->pinned);
}

int vhost_admission_retry(struct vhost_device *device)
{
	device->admission.retry_ns = 0;

	int rc = vhost_device_apply(device);

	if (!device->admission.retry_ns)
		stop_waiting(&device->admission);
	return rc;
}

void vhost_admission_end(struct vhost_admission *admission)
{
	if (admission->pinned)
		bdev_image_unpin(admission->pinned);
	bdev_put(admission->pinned);
	admission->pinned = NULL;
}
