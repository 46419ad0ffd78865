package main

import _ "github.com/cordon/cordon/internal/child/changes" // It registers its role.
