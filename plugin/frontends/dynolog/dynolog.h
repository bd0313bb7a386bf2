/* The front end that takes dynolog's place. */
#pragma once

#include "plugin/service/service.h"

struct dynolog_frontend;

/* Leaves `*frontend` NULL unless the configuration asks for it. */
int dynolog_frontend_new(struct dynolog_frontend **frontend, struct service *service,
                         error_text *error);
void dynolog_frontend_free(struct dynolog_frontend *frontend);
