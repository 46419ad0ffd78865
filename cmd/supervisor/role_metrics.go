package main

import _ "github.com/cordon/cordon/internal/child/metrics" // registers its role
