/* The one list of bdev modules, which every program has. */
#pragma once

void app_modules_add(void);
