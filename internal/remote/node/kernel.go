package node

import (
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
)

func savesMemory(spec *cordonv1.Spec) bool {
	return spec.GetIsolation() == cordonv1.IsolationMode_ISOLATION_MODE_GVISOR
}

func setIsolation(spec *cordonv1.Spec, kernel keys.Isolation) {
	switch kernel {
	case keys.Native:
		spec.Isolation = cordonv1.IsolationMode_ISOLATION_MODE_NATIVE
	case keys.GVisor:
		spec.Isolation = cordonv1.IsolationMode_ISOLATION_MODE_GVISOR
	}
}
