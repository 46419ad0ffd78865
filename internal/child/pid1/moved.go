package pid1

import (
	"github.com/cordon/cordon/internal/backend/native/initproc"
	"github.com/cordon/cordon/internal/model/initmsg"
)

// These have moved to initproc and initmsg.
type (
	Init    = initproc.Init
	Command = initproc.Command
	Exit    = initproc.Exit
	Place   = initproc.Place
	Program = initmsg.Program
	Instant = initmsg.Instant
)

// SpareName has moved to initmsg.
const SpareName = initmsg.SpareName

// These have moved to initproc and initmsg.
var (
	ErrDied = initproc.ErrDied
	Adopt   = initproc.Adopt
	Now     = initmsg.Now
)
