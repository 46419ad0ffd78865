package main

import _ "github.com/cordon/cordon/internal/child/pid1" // registers init's role
