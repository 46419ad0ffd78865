package main

import _ "github.com/cordon/cordon/internal/child/files" // It registers its role.
