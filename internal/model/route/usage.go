package route

// Usage is what has passed through a route. The API's RouteUsage describes it.
// It lies in memory that gateways share with the supervisor, so its layout is fixed.
type Usage struct {
	Requests, RefusedRequests uint64
	TxBytes, RxBytes          uint64

	InputTokens, OutputTokens, CachedInputTokens, EstimatedTokens uint64
	// PendingTokens is what the requests under way would add to EstimatedTokens if
	// they were cut off now. A gateway charges what its predecessor left here.
	PendingTokens uint64

	_ [7]uint64
}

// Tokens returns what counts against a budget.
func (u Usage) Tokens() uint64 { return u.InputTokens + u.OutputTokens + u.EstimatedTokens }
