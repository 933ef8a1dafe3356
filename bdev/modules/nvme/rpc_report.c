/* Describes NVMe controllers, their health and their bdevs, in the shapes that SPDK gives them. */
#include <endian.h>
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "bdev/modules/nvme/rpc.h"

#define KELVIN_AT_FREEZING 273

void nvme_rpc_list_free_at(struct bdev_nvme_ctrlr_info **list)
{
	bdev_nvme_list_free(*list);
}

static void set_unless_empty(json_object *object, const char *key, const char *text)
{
	if (text[0])
		control_set_string(object, key, text);
}

void nvme_rpc_describe_trid(json_object *object, const struct nvme_transport_id *trid)
{
	control_set_string(object, "trtype", trid->trtype);
	set_unless_empty(object, "adrfam", trid->adrfam);
	set_unless_empty(object, "traddr", trid->traddr);
	set_unless_empty(object, "trsvcid", trid->trsvcid);
	set_unless_empty(object, "subnqn", trid->subnqn);
}

static void describe_path(json_object *item, const struct nvme_ctrlr_info *path)
{
	const struct nvme_transport_id *trid = &path->options.trid;

	control_set_string(item, "state", nvme_ctrlr_state_name(path->state));
	nvme_rpc_describe_trid(control_set_object(item, "trid"), trid);
	control_set_int(item, "cntlid", le16toh(path->id.cntlid));

	json_object *host = control_set_object(item, "host");

	control_set_string(host, "nqn", trid->hostnqn);
	control_set_string(host, "addr", trid->hostaddr);
	control_set_string(host, "svcid", trid->hostsvcid);
	if (path->numa_node >= 0)
		control_set_int(item, "numa_id", path->numa_node);
	control_set_int(item, "io_queues", path->io_queues);
	control_set_int(item, "resets", (int64_t)path->resets);
	control_set_int(item, "timeouts", (int64_t)path->timeouts);
	if (path->absent_namespaces)
		control_set_int(item, "absent_namespaces", path->absent_namespaces);
	if (path->fence_ns)
		control_set_int(item, "write_hold_ms", (int64_t)(path->fence_ns / CORE_MSEC));
	set_unless_empty(item, "last_error", path->error);
}

static int get_controllers(struct control_call *call)
{
	NVME_RPC_AUTO_LIST struct bdev_nvme_ctrlr_info *list = NULL;
	int rc = bdev_nvme_list(control_get_string(call->params, "name"), &list);

	if (rc < 0)
		return rc == -ENODEV ? -EINVAL : rc; /* as SPDK's does */
	call->result = control_new_array();
	for (const struct bdev_nvme_ctrlr_info *info = list; info; info = info->next) {
		json_object *item = control_append_object(call->result);

		control_set_string(item, "name", info->name);

		json_object *paths = control_set_array(item, "ctrlrs");

		for (unsigned i = 0; i < info->path_count; i++)
			describe_path(control_append_object(paths), &info->paths[i]);
	}
	return 0;
}

static void describe_identity(json_object *object, const struct nvme_ctrlr_info *path)
{
	control_set_string(object, "model_number", path->model);
	control_set_string(object, "serial_number", path->serial);
	control_set_string(object, "firmware_revision", path->firmware);
}

/* The log's counters have 128 bits and json-c's integers 64, so the digits are written here. */
static void set_counter(json_object *object, const char *key, const uint8_t little_endian[16])
{
	char digits[40] = "", *first = &digits[sizeof(digits) - 1];
	unsigned __int128 value = 0;

	for (int i = 15; i >= 0; i--)
		value = value << 8 | little_endian[i];
	for (unsigned __int128 rest = value; rest || !*first; rest /= 10)
		*--first = (char)('0' + rest % 10);
	control_set(object, key, json_object_new_double_s((double)value, first));
}

static int get_health(struct control_call *call)
{
	struct nvme_ctrlr_info path;
	struct nvme_smart_log log;
	int rc = bdev_nvme_get_health(control_get_string(call->params, "name"), &path, &log);

	if (rc < 0)
		return rc;

	json_object *result = call->result = control_new_object();

	describe_identity(result, &path);
	control_set_string(result, "traddr", path.options.trid.traddr);
	control_set_int(result, "critical_warning", log.critical_warning);
	control_set_int(result, "temperature_celsius",
			(log.temperature[0] | log.temperature[1] << 8) - KELVIN_AT_FREEZING);
	control_set_int(result, "available_spare_percentage", log.avail_spare);
	control_set_int(result, "available_spare_threshold_percentage", log.spare_thresh);
	control_set_int(result, "percentage_used", log.percent_used);
	set_counter(result, "data_units_read", log.data_units_read);
	set_counter(result, "data_units_written", log.data_units_written);
	set_counter(result, "host_read_commands", log.host_reads);
	set_counter(result, "host_write_commands", log.host_writes);
	set_counter(result, "controller_busy_time", log.ctrl_busy_time);
	set_counter(result, "power_cycles", log.power_cycles);
	set_counter(result, "power_on_hours", log.power_on_hours);
	set_counter(result, "unsafe_shutdowns", log.unsafe_shutdowns);
	set_counter(result, "media_errors", log.media_errors);
	set_counter(result, "num_err_log_entries", log.num_err_log_entries);
	control_set_int(result, "warning_temperature_time_minutes", le32toh(log.warning_temp_time));
	control_set_int(result, "critical_composite_temperature_time_minutes",
			le32toh(log.critical_comp_time));

	/* SPDK repeats one key for the sensors, of which a JSON reader keeps the last. */
	json_object *sensors = control_set_array(result, "temperature_sensors_celsius");

	for (size_t i = 0; i < CORE_ARRAY_SIZE(log.temp_sensor); i++) {
		int celsius = le16toh(log.temp_sensor[i]) - KELVIN_AT_FREEZING;

		if (log.temp_sensor[i]) {
			control_set_int(result, "temperature_sensor_celsius", celsius);
			control_append(sensors, json_object_new_int(celsius));
		}
	}
	return 0;
}

static void describe_route(json_object *item, const struct nvme_ctrlr_info *path,
			   const struct nvme_ns_info *ns)
{
	const struct nvme_transport_id *trid = &path->options.trid;
	json_object *member;
	char text[32];

	if (strcmp(trid->trtype, "PCIe") == 0)
		control_set_string(item, "pci_address", trid->traddr);
	nvme_rpc_describe_trid(control_set_object(item, "trid"), trid);

	member = control_set_object(item, "ctrlr_data");
	control_set_int(member, "cntlid", le16toh(path->id.cntlid));
	snprintf(text, sizeof(text), "0x%04x", le16toh(path->id.vid));
	control_set_string(member, "vendor_id", text);
	describe_identity(member, path);
	if (path->id.subnqn[0])
		control_set(member, "subnqn",
			    json_object_new_string_len(
				    path->id.subnqn,
				    (int)strnlen(path->id.subnqn, sizeof(path->id.subnqn))));
	control_set_bool(member, "multi_ctrlr", path->id.cmic & NVME_CTRL_CMIC_MULTI_CTRL);
	control_set_bool(member, "ana_reporting",
			 path->id.cmic & NVME_CTRL_CMIC_MULTI_ANA_REPORTING);

	snprintf(text, sizeof(text), path->version & 0xff ? "%u.%u.%u" : "%u.%u",
		 path->version >> 16, path->version >> 8 & 0xff, path->version & 0xff);
	control_set_string(control_set_object(item, "vs"), "nvme_version", text);

	member = control_set_object(item, "ns_data");
	control_set_int(member, "id", ns->nsid);
	control_set_bool(member, "can_share", ns->shared);
}

void nvme_rpc_describe_bdev(json_object *drivers, json_object *own, const struct bdev_info *bdev)
{
	NVME_RPC_AUTO_LIST struct bdev_nvme_ctrlr_info *list = NULL;
	json_object *routes = control_set_array(drivers, "nvme");

	bdev_nvme_list(NULL, &list);
	for (const struct bdev_nvme_ctrlr_info *info = list; info; info = info->next) {
		for (unsigned disk = 0; disk < info->disk_count; disk++) {
			if (strcmp(info->disks[disk].name, bdev->name) != 0)
				continue;
			for (unsigned i = 0; i < info->path_count; i++)
				if (info->disks[disk].routes & 1U << i)
					describe_route(control_append_object(routes),
						       &info->paths[i], &info->disks[disk].ns);
			nvme_multipath_describe(drivers, &info->disks[disk].multipath, "mp_policy",
						"rr_min_io");
		}
	}
}

enum { PATH_STATE, PATH_RESETS, PATH_TIMEOUTS };

static void put_path(struct control_page *page, const char *controller,
		     const struct nvme_ctrlr_info *path)
{
	const struct nvme_transport_id *trid = &path->options.trid;
	size_t at = control_page_label(page, 0, "controller", controller);

	at = control_page_label(page, at, "trtype", trid->trtype);
	at = control_page_label(page, at, "traddr", trid->traddr);
	at = control_page_label(page, at, "trsvcid", trid->trsvcid);
	at = control_page_label(page, at, "hostaddr", trid->hostaddr);
	at = control_page_label(page, at, "hostsvcid", trid->hostsvcid);
	control_page_put(page, PATH_RESETS, path->resets);
	control_page_put(page, PATH_TIMEOUTS, path->timeouts);
	/* The state before these has the name of one of them. */
	for (int state = NVME_CTRLR_LIVE; state <= NVME_CTRLR_DELETING; state++) {
		const char *name = nvme_ctrlr_state_name(state);

		control_page_label(page, at, "state", name);
		control_page_put(page, PATH_STATE,
				 strcmp(name, nvme_ctrlr_state_name(path->state)) == 0);
	}
}

void nvme_rpc_put_metrics(struct control_page *page)
{
	NVME_RPC_AUTO_LIST struct bdev_nvme_ctrlr_info *list = NULL;

	bdev_nvme_list(NULL, &list);
	for (const struct bdev_nvme_ctrlr_info *info = list; info; info = info->next)
		for (unsigned i = 0; i < info->path_count; i++)
			put_path(page, info->name, &info->paths[i]);
}

/* clang-format off */
const struct control_metric nvme_rpc_metrics[] = {
	[PATH_STATE] = { "ferrule_nvme_path_state", "gauge", "1 for the state that the path is in." },
	[PATH_RESETS] = { "ferrule_nvme_path_resets_total", "counter", "Resets and reconnections of the path." },
	[PATH_TIMEOUTS] = { "ferrule_nvme_path_timeouts_total", "counter", "Commands that timed out on the path." },
	{ 0 },
};

const struct control_method nvme_rpc_report_methods[] = {
	{
		.name = "bdev_nvme_get_controllers",
		.help = "Lists NVMe controllers, and the state of each path.",
		.run = get_controllers,
		.phase = CONTROL_PHASE_ADJUST,
		.params = CONTROL_PARAMS(CONTROL_PARAM("name", STRING, OPTIONAL, "only this controller")),
	}, {
		.name = "bdev_nvme_get_controller_health_info",
		.help = "Reads a controller's SMART log.",
		.run = get_health,
		.phase = CONTROL_PHASE_ADJUST,
		.failure_code = CONTROL_INTERNAL_ERROR,
		.params = CONTROL_PARAMS(NVME_RPC_NAME_PARAM),
	},
	{ 0 },
};
/* clang-format on */
