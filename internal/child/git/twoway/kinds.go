package twoway

import "github.com/cordon/cordon/internal/child/git/twoway/record"

// The kinds of item in a repository's record. Each comment says what the items' names and values are.
// The packages moves, settings, shallow and worktrees have further kinds.
const (
	// refKind has the agreed value of each ref for which that is not the value at launch. "" means no ref.
	refKind record.Kind = "ref"
	// wholeKind has the agreed stashes, and the digest of the agreed operation.
	wholeKind record.Kind = "whole"
	// logKind has, for a ref, how much of the sandbox's reflog the host has.
	logKind record.Kind = "log"
	// keptKind maps a ref that the host has not taken to its name beneath refs/cordon/.
	keptKind record.Kind = "kept"
	// ownStashKind names the stashes that came from the sandbox.
	ownStashKind record.Kind = "own-stash"
	// hiddenKind names the paths whose files the sandbox does not see.
	hiddenKind record.Kind = "hidden"
	// heldKind names the patterns and host paths that the guard holds beside its own list.
	heldKind record.Kind = "held"
	// hookKind has the digest of each hook that the sandbox was given.
	hookKind record.Kind = "hook"
	// obeyedKind names the obeyed files that the sandbox has staged on the host.
	obeyedKind record.Kind = "obeyed"
	// noticeKind names what the user is to be told.
	noticeKind record.Kind = "notice"

	// The remaining kinds are kept for each side; see side.kind.

	// configKind has the values of each key, and patternsKind the digest of each file of patterns, as last seen.
	configKind   record.Kind = "config"
	patternsKind record.Kind = "patterns"
	// These have the values that a round has set out to write.
	pendingRefKind   record.Kind = "pending-ref"
	pendingIndexKind record.Kind = "pending-index"
	pendingWholeKind record.Kind = "pending-whole"
)
