package main

import _ "github.com/cordon/cordon/internal/child/truststore" // It registers its role.
