#include "control/json_strict.h"

#include <ctype.h>
#include <stdbool.h>

/* So that many short texts in one buffer do not each scan the rest of it. */
#define ASCII_RUN_MAX 4096

/* Only runs of other bytes than ASCII are read leniently, which still keeps them to strings. */
json_object *json_strict_parse_some(json_tokener *tokener, int flags, const char *text,
				    size_t length)
{
	bool ascii = length == 0 || isascii(text[0]);
	size_t run = 0;

	while (run < length && isascii(text[run]) == ascii && !(ascii && run == ASCII_RUN_MAX))
		run++;
	json_tokener_set_flags(tokener, flags | (ascii ? JSON_TOKENER_STRICT : 0));
	return json_tokener_parse_ex(tokener, text, (int)run);
}
