/* Drives that need a workaround, by PCI id. Linux's and SPDK's drivers found them. */
#include <errno.h>
#include <string.h>

#include "nvme/pcie.h"

#define ANY_DEVICE 0xffff

static const struct {
	uint16_t vendor, device;
	unsigned quirks;
} drives[] = {
	{ 0x126f, 0x2263, NVME_QUIRK_NO_ID_LIST },	    /* Silicon Motion */
	{ 0x144d, 0xa809, NVME_QUIRK_NO_WRITE_ZEROES },	    /* Samsung MZALQ */
	{ 0x144d, 0xa80b, NVME_QUIRK_NO_WRITE_ZEROES },	    /* Samsung PM9B1 */
	{ 0x144d, 0xa821, NVME_QUIRK_DELAY_AFTER_DISABLE }, /* Samsung PM1725 */
	{ 0x144d, 0xa822, NVME_QUIRK_DELAY_AFTER_DISABLE | NVME_QUIRK_NO_WRITE_ZEROES },
	{ 0x144d, 0xa826, NVME_QUIRK_DELAY_AFTER_DISABLE },
	{ 0x15b7, 0x2001, NVME_QUIRK_NO_WRITE_ZEROES }, /* SanDisk Skyhawk */
	{ 0x1987, 0x5019, NVME_QUIRK_NO_WRITE_ZEROES }, /* Phison E19 */
	{ 0x1987, 0x5021, NVME_QUIRK_NO_WRITE_ZEROES }, /* Phison E21 */
	{ 0x19e5, ANY_DEVICE, NVME_QUIRK_NO_SGL },	/* Huawei */
	{ 0x1b4b, 0x1092, NVME_QUIRK_NO_ID_LIST },	/* Lexar */
	{ 0x1bb1, 0x0100, NVME_QUIRK_DELAY_AFTER_DISABLE | NVME_QUIRK_NO_ID_LIST }, /* Nytro */
	{ 0x1c58, 0x0003, NVME_QUIRK_DELAY_AFTER_DISABLE },			    /* HGST */
	{ 0x1c58, 0x0023, NVME_QUIRK_DELAY_AFTER_DISABLE },			    /* WDC SN200 */
	{ 0x1c5c, 0x1504, NVME_QUIRK_NO_WRITE_ZEROES },	    /* SK hynix PC400 */
	{ 0x1c5c, 0x1d59, NVME_QUIRK_NO_WRITE_ZEROES },	    /* SK hynix BC901 */
	{ 0x1c5f, 0x0540, NVME_QUIRK_DELAY_AFTER_DISABLE }, /* Memblaze PBlaze4 */
	{ 0x1cc4, 0x6302, NVME_QUIRK_NO_WRITE_ZEROES },	    /* UMIS */
	{ 0x1cc4, 0x6303, NVME_QUIRK_NO_WRITE_ZEROES },
	{ 0x1d97, 0x2263, NVME_QUIRK_NO_WRITE_ZEROES }, /* SPCC */
	{ 0x2646, 0x5016, NVME_QUIRK_NO_WRITE_ZEROES }, /* Kingston */
	{ 0x2646, 0x5018, NVME_QUIRK_NO_WRITE_ZEROES },
	{ 0x2646, 0x501a, NVME_QUIRK_NO_WRITE_ZEROES },
	{ 0x2646, 0x501b, NVME_QUIRK_NO_WRITE_ZEROES },
	{ 0x2646, 0x501e, NVME_QUIRK_NO_WRITE_ZEROES },
	{ 0x2646, 0x502f, NVME_QUIRK_NO_WRITE_ZEROES },
	{ 0x8086, 0x0953, NVME_QUIRK_STRIPE }, /* Intel 750, P3700 */
	{ 0x8086, 0x0a53, NVME_QUIRK_STRIPE }, /* Intel P3520 */
	{ 0x8086, 0x0a54, NVME_QUIRK_STRIPE }, /* Intel P4500, P4600 */
	{ 0x8086, 0x0a55, NVME_QUIRK_STRIPE }, /* Dell's P4600 */
	{ 0x8086, 0x0b60, NVME_QUIRK_STRIPE },
	{ 0x8086, 0xf1a5, NVME_QUIRK_NO_WRITE_ZEROES }, /* Intel 600p */
};

/* By bit. */
static const char *const names[] = { "no-write-zeroes",	    "no-sgl", "no-id-list",
				     "delay-after-disable", "stripe", "always-flush" };

unsigned nvme_quirks_find(uint32_t id)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(drives); i++) {
		if (drives[i].vendor == id >> 16 &&
		    (drives[i].device == (uint16_t)id || drives[i].device == ANY_DEVICE))
			return drives[i].quirks;
	}
	return 0;
}

static unsigned quirk_named(const char *name, size_t length)
{
	for (size_t i = 0; i < CORE_ARRAY_SIZE(names); i++) {
		if (strlen(names[i]) == length && memcmp(names[i], name, length) == 0)
			return 1U << i;
	}
	return 0;
}

int nvme_quirks_parse(const char *text, unsigned *quirks)
{
	*quirks = 0;
	for (const char *name = text; strcmp(text, "none") != 0; name++) {
		size_t length = strcspn(name, "+");
		unsigned quirk = quirk_named(name, length);

		if (!quirk)
			return core_fail(-EINVAL,
					 "nvme: unknown quirk \"%.*s\"; give none, or join some of "
					 "these with +: no-write-zeroes, no-sgl, no-id-list, "
					 "delay-after-disable, stripe, always-flush",
					 (int)CORE_MIN(length, 40), name);
		*quirks |= quirk;
		name += length;
		if (!*name)
			break;
	}
	return 0;
}
