/* Sets of cores, in SPDK's two notations and in taskset's lists. */
#include <ctype.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "core/core.h"

static const char hex_digits[] = "0123456789abcdef";

static bool parse_number(const char **text, unsigned long *number)
{
	char *end;

	*text += strspn(*text, " ");
	if (!isdigit((unsigned char)**text))
		return false;
	*number = strtoul(*text, &end, 10);
	*text = end + strspn(end, " ");
	return *number < CPU_SETSIZE;
}

static bool parse_list(const char *text, const char *end, cpu_set_t *set)
{
	for (;; text++) {
		unsigned long first, last;

		if (!parse_number(&text, &first))
			return false;
		last = first;
		if (*text == '-') {
			text++;
			if (!parse_number(&text, &last) || last < first)
				return false;
		}
		while (first <= last) {
			CPU_SET(first, set);
			first++;
		}
		if (*text != ',')
			return strcmp(text, end) == 0;
	}
}

static bool parse_mask(const char *text, cpu_set_t *set)
{
	size_t cpu = 0;

	if (strncasecmp(text, "0x", 2) == 0)
		text += 2;
	for (size_t i = strlen(text); i-- > 0;) {
		if (text[i] == ',') /* as in the kernel's masks */
			continue;

		const char *digit = strchr(hex_digits, tolower((unsigned char)text[i]));

		if (!digit)
			return false;
		for (int bit = 0; bit < 4; bit++, cpu++) {
			if (!((digit - hex_digits) & 1 << bit))
				continue;
			if (cpu >= CPU_SETSIZE)
				return false;
			CPU_SET(cpu, set);
		}
	}
	return true;
}

int core_cpuset_parse(const char *text, cpu_set_t *set)
{
	bool is_list = text[0] == '[' || strchr(text, '-'), is_bracketed = text[0] == '[';
	const char *comma = strrchr(text, ',');

	CPU_ZERO(set);
	if (!(is_list ? parse_list(text + is_bracketed, is_bracketed ? "]" : "", set)
		      : parse_mask(text, set)) ||
	    !CPU_COUNT(set))
		return core_fail(
			-EINVAL,
			"core mask '%s' names no usable set of cores; give hex such as 0x3, "
			"or a list such as 2-3 or [0,2], of cores below %d",
			text, CPU_SETSIZE);
	/* The kernel's masks have commas too, before each eight digits. */
	if (!is_list && comma && strlen(comma + 1) < 8 && !text[strspn(text, "0123456789,")])
		core_log(CORE_LOG_WARNING,
			 "core mask '%s' is read as hex, as SPDK reads it; for a list of cores, "
			 "write [%s]",
			 text, text);
	return 0;
}

const char *core_cpuset_format(const cpu_set_t *set, char text[CORE_CPUSET_TEXT_MAX])
{
	char *next = text;

	for (int base = CPU_SETSIZE - 4; base >= 0; base -= 4) {
		unsigned digit = 0;

		for (int bit = 0; bit < 4; bit++)
			digit |= (CPU_ISSET(base + bit, set) != 0) << bit;
		if (digit || next != text || base == 0)
			*next++ = hex_digits[digit];
	}
	*next = '\0';
	return text;
}
