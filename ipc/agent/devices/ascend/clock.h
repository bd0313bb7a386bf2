/* The anchor of the host's clock, which stamps the runtime's reports. */
#pragma once

/* Call it before each report: sends a new anchor if one is due. */
void host_clock_refresh(void);
/* Makes the next anchor due now. */
void host_clock_expire(void);
