package main

// The git helper registers its role when its package is initialised.
import _ "github.com/cordon/cordon/internal/child/git"
