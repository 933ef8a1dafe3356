/* Telling a raw image from one that only looks like a disk to those who know its format. */
#pragma once

/* Returns a phrase such as "a qcow2 image", or NULL if the file seems raw or cannot be read. */
const char *file_format_guess(const char *path);
