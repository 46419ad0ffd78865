package sandbox

import (
	"context"
	"errors"
)

// Init and its commands cannot be kept yet, so their sandbox ends
// with its supervisor, and the next one takes it down.

func (b *builder) keepChildren() error { return b.network.Keep() }

func (b *builder) adoptInit() error { return errors.ErrUnsupported }

func (s *Sandbox) adoptCommands(context.Context) error { return errors.ErrUnsupported }

func (s *Sandbox) adoptEndedCommands() {}
