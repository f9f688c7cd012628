// Stands in for <stdio.h>, which NVRTC lacks.
#pragma once

// printf is built in.
