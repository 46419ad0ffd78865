package route

import "sync/atomic"

// Usage is what has passed through a route. The API's RouteUsage describes it.
// It lies in memory that gateways share with the supervisor, so its layout is fixed.
type Usage struct {
	Requests        uint64 `json:"requests"`
	RefusedRequests uint64 `json:"refusedRequests"`
	TxBytes         uint64 `json:"txBytes"`
	RxBytes         uint64 `json:"rxBytes"`

	InputTokens       uint64 `json:"inputTokens"`
	OutputTokens      uint64 `json:"outputTokens"`
	CachedInputTokens uint64 `json:"cachedInputTokens"`
	EstimatedTokens   uint64 `json:"estimatedTokens"`
	// PendingTokens is what the requests under way would add to EstimatedTokens if
	// they were cut off now. A gateway charges what its predecessor left here.
	PendingTokens uint64 `json:"pendingTokens"`

	_ [7]uint64
}

// Tokens returns what counts against a budget.
func (u Usage) Tokens() uint64 { return u.InputTokens + u.OutputTokens + u.EstimatedTokens }

// Reset sets each counter to zero, atomically.
func (u *Usage) Reset() {
	for _, counter := range []*uint64{
		&u.Requests, &u.RefusedRequests, &u.TxBytes, &u.RxBytes, &u.InputTokens, &u.OutputTokens, &u.CachedInputTokens, &u.EstimatedTokens, &u.PendingTokens,
	} {
		atomic.StoreUint64(counter, 0)
	}
}
