package main

import _ "github.com/cordon/cordon/internal/child/gateway" // registers the role
