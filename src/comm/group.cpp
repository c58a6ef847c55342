#include "lockstep/group.h"
