package egress

type (
	// Workshop is now Builder.
	Workshop = Builder
	// Shape is now Topology.
	Shape = Topology
)

// These are now NewBuilder and TopologyOf.
var (
	NewWorkshop = NewBuilder
	ShapeOf     = TopologyOf
)
