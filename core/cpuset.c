/* Sets of cores, in SPDK's two notations. */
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

static bool parse_list(const char *text, cpu_set_t *set)
{
	do {
		unsigned long first, last;

		text++; /* the bracket or a comma */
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
	} while (*text == ',');
	return strcmp(text, "]") == 0;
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
	CPU_ZERO(set);
	if (!(text[0] == '[' ? parse_list(text, set) : parse_mask(text, set)) || !CPU_COUNT(set))
		return core_fail(
			-EINVAL,
			"core mask '%s' names no usable set of cores; give hex such as 0x3, "
			"or a list such as [0,2-3], of cores below %d",
			text, CPU_SETSIZE);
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
