package kube

import (
	"context"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strconv"
)

// peerPort is the name of the Service's port on which nodes call each other.
const peerPort = "peer"

// Endpoint is one Pod of the Service.
type Endpoint struct {
	Node string
	// Address is empty for a Pod without the port, such as a supervisor's. That still shows that
	// the node may have sandboxes.
	Address            string
	Ready, Terminating bool
}

type endpointSlice struct {
	Meta
	Ports []struct {
		Name string
		Port int
	}
	Endpoints []struct {
		Addresses  []string
		NodeName   string
		Conditions struct {
			Ready       *bool
			Terminating bool
		}
	}
}

// FollowEndpoints calls changed with the endpoints of a Service in the account's namespace: once
// before it returns, and from run at each change.
func (c *Client) FollowEndpoints(ctx context.Context, service string, changed func([]Endpoint)) (run func(context.Context), _ error) {
	path := fmt.Sprintf("/apis/discovery.k8s.io/v1/namespaces/%s/endpointslices?labelSelector=%s",
		url.PathEscape(c.namespace), url.QueryEscape("kubernetes.io/service-name="+service))
	return follow(ctx, c, path, func(all []endpointSlice) {
		var endpoints []Endpoint
		for _, slice := range all {
			endpoints = append(endpoints, slice.endpoints()...)
		}
		changed(endpoints)
	})
}

func (s endpointSlice) endpoints() (endpoints []Endpoint) {
	for _, e := range s.Endpoints {
		// Kubernetes says to take an unknown readiness as ready.
		endpoint := Endpoint{Node: e.NodeName, Ready: e.Conditions.Ready == nil || *e.Conditions.Ready, Terminating: e.Conditions.Terminating}
		for _, port := range s.Ports {
			if port.Name == peerPort && len(e.Addresses) > 0 {
				endpoint.Address = net.JoinHostPort(e.Addresses[0], strconv.Itoa(port.Port))
			}
		}
		if endpoint.Node != "" {
			endpoints = append(endpoints, endpoint)
		}
	}
	return endpoints
}

type node struct {
	Meta
	Spec struct{ Unschedulable bool }
}

// FollowCordon is like FollowEndpoints, for whether `kubectl cordon` has marked a node.
func (c *Client) FollowCordon(ctx context.Context, name string, changed func(cordoned bool)) (run func(context.Context), _ error) {
	return follow(ctx, c, "/api/v1/nodes?fieldSelector="+url.QueryEscape("metadata.name="+name), func(nodes []node) {
		changed(slices.ContainsFunc(nodes, func(n node) bool { return n.Spec.Unschedulable }))
	})
}
