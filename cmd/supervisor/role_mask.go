package main

import _ "github.com/cordon/cordon/internal/child/mask" // It registers its role.
