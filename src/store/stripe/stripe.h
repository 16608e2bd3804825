#pragma once

#include "store/stripe/label.h"
#include "store/stripe/stripe_inner.h"
