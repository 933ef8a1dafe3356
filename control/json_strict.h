/* Strict JSON that may hold raw UTF-8, which json-c 0.18's strict mode takes for control bytes. */
#pragma once

#include <json-c/json.h>

/*
 * As json_tokener_parse_ex() with JSON_TOKENER_STRICT and `flags`, but it may stop early with
 * json_tokener_continue: call it again from json_tokener_get_parse_end().
 */
json_object *json_strict_parse_some(json_tokener *tokener, int flags, const char *text,
				    size_t length);
